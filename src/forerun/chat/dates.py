"""Pins the date that a template writes as today's.

Templates get it from `strftime_now`. transformers passes them only plain data, so a macro of that name replaces it.
"""

import json
from datetime import date

_DIRECTIVES = [*"aAwdebBmyYHIpMSfzZjUWcxXFDTRGuV", *(f"-{letter}" for letter in "dmHIMSj")]

_MACRO = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{% set written = namespace(text=part) %}"
    "{% for directive, value in VALUES.items() %}{% set written.text = written.text.replace(directive, value) %}"
    "{% endfor %}{{ written.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)


def with_date(source: str, day: date) -> str:
    """The source of a template for which it is always the midnight that begins `day`."""
    if "strftime_now" not in source:
        return source
    values = {f"%{directive}": day.strftime(f"%{directive}") for directive in _DIRECTIVES}
    return _MACRO.replace("VALUES", json.dumps(values)) + source
