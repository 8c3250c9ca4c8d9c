"""Tools for people: the doctor, and the check of an adapter."""
