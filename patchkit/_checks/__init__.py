"""The rules that decide whether a patch fits its host, written once for two sources of facts.

``facts`` says what the rules need to know, ``objects`` answers from live objects, and
``patchkit._static`` answers from source.
"""
