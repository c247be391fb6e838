"""Reading the page's packets, as its script does."""

import json

import numpy as np


def unpack(packet):
    end = 4 + int.from_bytes(packet[:4], "little")
    floats = np.frombuffer(packet[end:], np.uint8).reshape(8, -1).T.copy().view("<f8").ravel()
    return json.loads(
        packet[4:end], object_hook=lambda own: floats[slice(*own["$floats"])] if "$floats" in own else own
    )
