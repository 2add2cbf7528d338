"""A thinking block's signature. It proves nothing here, but it carries the thoughts that a client asked to omit."""

import base64

_PREFIX = "forerun1:"


def signature_for(omitted_thoughts: str) -> str:
    return _PREFIX + base64.b64encode(omitted_thoughts.encode()).decode()


def thoughts_in(signature: str) -> str:
    """Another server's signature holds none that a model here could read."""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX)).decode() if signature.startswith(_PREFIX) else ""
    except ValueError:
        return ""
