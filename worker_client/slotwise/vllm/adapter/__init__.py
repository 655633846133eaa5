"""Everything that Slotwise reads from an engine, so that no other file knows how vLLM's releases differ.

Releases are told apart by the names that they have, since plugins and development builds report odd versions.
`make test-engines` checks each of these names against each supported release.
"""
