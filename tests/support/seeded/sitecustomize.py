"""Python runs this in each process of a test's server, so that a session which names no seed always gets the same one.

On random weights, an unlucky seed gives a reply with nothing to say aloud.
"""

import secrets

secrets.randbits = lambda bits: 0
