"""Telling what may identify a person, which a policy's folder must not hold in the clear."""

import re

from offline_prompts.tables.columns import plain_name

_CONTACT = {"email", "mail", "phone", "telephone", "tel", "mobile", "addr", "msisdn", "ip", "ssn", "passport", "iban"}
_PERSON = {"user", "customer", "member", "account", "client", "person", "patient", "employee", "visitor", "author"}
_LABEL = {
    "id",
    "uid",
    "uuid",
    "guid",
    "key",
    "number",
    "no",
    "name",
    "username",
    "surname",
    "login",
    "handle",
    "address",
}
EMAIL = re.compile(r"[\w.+-]{1,64}@[\w.-]{1,255}\.[a-zA-Z]{2,}")
_NUMBER = re.compile(r"(?:\d[ ().:-]{0,2}){7}|(?:\d{1,3}\.){3}\d|[\da-fA-F:-]{16}")


def is_personal_number(column: str) -> bool:
    """Whether numbers under that name are labels of people, such as `phone` or `customer_id`, and no amounts."""
    *others, last = plain_name(column).split("_")
    return last in _CONTACT or (bool(others) and last in _LABEL and others[-1] in _PERSON | _CONTACT)


def may_name_people(column: str) -> bool:
    """More widely, whether its values are better not shown."""
    words = plain_name(column).split("_")
    return bool(_CONTACT & set(words)) or words[-1] in _LABEL | _PERSON or words[-1].endswith("name")


def has_identifier(text: str) -> bool:
    """An e-mail address, or a long run of digits or of hexadecimal, such as a telephone number, an address or an id."""
    return bool(EMAIL.search(text) or _NUMBER.search(text))
