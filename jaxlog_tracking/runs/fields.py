"""How the value of a config field is shown."""

import json


def field_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
