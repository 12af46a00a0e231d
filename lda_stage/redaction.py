"""Redaction of secrets in logs, errors and stored files, and escaping of control characters for terminals."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

REDACTED = "***"
SECRET_OPTION = re.compile(
    "key|secret|token|pass|pwd|credential|signature|^sig$|auth|cookie|connection_string", re.IGNORECASE
)

_MIN_SECRET_LENGTH = 4  # shorter strings would match ordinary words of a message
_CHAIN_SEPARATOR = re.compile(r"::(?=[\w+.-]+://)")  # fsspec's, as in zip://a.parquet::https://host/a.zip
_URL_PREFIX = re.compile(r"\s*[\w+.:-]+://")
_URL_IN_TEXT = re.compile(r"""(?<![\w+.-])[\w+.-]+://\S*[^\s.,:;)\]>'"]""")  # without the sentence's punctuation


@dataclass(frozen=True, repr=False)
class ParsedUrl:
    """A URL with its secret components separated from `location`, the host, port and path."""

    scheme: str
    user_info: str
    location: str
    query: str  # with its leading "?" and the fragment
    is_malformed: bool = False  # the user info has an unescaped delimiter, so clients would parse a wrong host

    def __str__(self) -> str:
        """Return the display form, which is safe to log and store."""
        if self.user_info and not self.location:
            return f"{self.scheme}://{REDACTED}"
        user_info = f"{REDACTED}@" if self.user_info else ""
        query = f"?{REDACTED}" if self.query else ""
        return f"{self.scheme}://{user_info}{self.location}{query}"

    def list_secrets(self) -> list[str]:
        """Return the substrings that a library's or server's message must not repeat."""
        user_name, _, password = self.user_info.partition(":")
        parameters = [parameter.partition("=") for parameter in self.query[1:].split("&")]
        values = [password or user_name, *(value for name, _, value in parameters if SECRET_OPTION.search(name))]
        values += [unquote(value) for value in values]
        components = [self.user_info, self.query[1:]]
        return [secret for secret in components + values if len(secret) >= _MIN_SECRET_LENGTH]


def parse_url(url: str) -> ParsedUrl:
    """Split `url`, which contains "://". If its user info is ambiguous, the longest candidate is the secret."""
    scheme, _, remainder = url.partition("://")
    is_http = scheme.lower().endswith(("http", "https"))
    try:
        parts = urlsplit(f"//{remainder}", allow_fragments=is_http)
    except ValueError:  # brackets that enclose no IPv6 address
        return ParsedUrl(scheme, remainder, "", "", is_malformed="@" in remainder)
    if "@" in parts.path + parts.query + parts.fragment and _has_invalid_port(parts):
        return ParsedUrl(scheme, remainder, "", "", is_malformed=True)

    query = f"?{parts.query}" if parts.query else ""
    if parts.fragment:
        query += f"#{parts.fragment}"
    path = parts.path
    if not is_http and not _has_parameter(query):
        path += "?" if remainder.endswith("?") and not query else query
        query = ""
    if ":" in parts.netloc:  # in user:123/abc@host, the apparent port and path may be a password
        user_info, _, location = (parts.netloc + path).rpartition("@")
    else:
        user_info, _, host = parts.netloc.rpartition("@")
        location = host + path
    return ParsedUrl(scheme, user_info, location, query)


def _has_invalid_port(parts: SplitResult) -> bool:
    try:
        return parts.port is None and parts.netloc.endswith(":")
    except ValueError:
        return True


def _has_parameter(query: str) -> bool:
    """Return whether `query` has a name=value pair. On an object store, "?" is otherwise a glob's wildcard."""
    return re.search(r"[?&][^/?&=]+=", query) is not None


def redact_url(value: str) -> str:
    """Return the display form of a configured `value`: one URL, which may contain spaces, or any other string."""
    if not _URL_PREFIX.match(value):
        return redact_urls(value)
    return "::".join(str(parse_url(url)) if "://" in url else url for url in _CHAIN_SEPARATOR.split(value))


def redact_urls(text: str) -> str:
    """Redact the URLs in a message, including those that were not configured, such as the target of a redirect."""
    return _URL_IN_TEXT.sub(lambda match: redact_url(match[0]), text)


def find_secrets(value: Any, is_secret: bool = False) -> Iterator[str]:
    """Yield the credentials in `value`: a URL, a mapping of options, or a list of either."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from find_secrets(item, is_secret or bool(SECRET_OPTION.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from find_secrets(item, is_secret)
    elif isinstance(value, str):
        stripped_value = value.strip()  # a message would show the newline of a secret's file as an escape
        if is_secret and len(stripped_value) >= _MIN_SECRET_LENGTH:
            yield stripped_value
        for url in _CHAIN_SEPARATOR.split(stripped_value):
            if "://" in url:
                yield from parse_url(url).list_secrets()


def redact_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Return `text` without `secrets` and without the user info and query of any URL."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return redact_urls(text)


def escape_control_characters(text: str) -> str:
    """Return `text` with its unprintable characters escaped, because a terminal would interpret them."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
