"""Calls on arrays that lie on several devices.

A call is split along the axes that its rule allows and its arguments are sharded on, and gathered
along all others. Without a rule it has one shard, which is the whole call.
"""
