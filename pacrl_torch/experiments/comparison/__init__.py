"""``task=compare``: is a new policy better than the one that wrote the logs?"""
