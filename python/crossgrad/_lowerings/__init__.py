"""The rules that turn one framework's operators into another's: a folder for each pair."""
