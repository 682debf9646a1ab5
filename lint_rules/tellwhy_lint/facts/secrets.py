"""What a name, or the words before a value, say about how sensitive the value is."""

import re
from functools import lru_cache

from tellwhy_lint.facts.names import mentions, snake, vocabulary

CREDENTIAL, HEADERS, EMAIL = "a credential", "a whole header map", "an e-mail address"

_CREDENTIALS = vocabulary("""
    password passwd pwd passphrase secret apikey authorization bearer jwt credentials creds cookie
    cookies
""")
# Most keys index a cache or a dictionary. These are credentials.
_KEY_KINDS = vocabulary("""
    api secret private access master admin auth upstream vendor signing encryption license licence
    subscription virtual gateway customer live plain plaintext webhook hmac role valid working
    openai ai anthropic openrouter gemini azure aws stripe groq mistral cohere sendgrid
""")
# In a gateway most tokens are pieces of text, and a few are cursors or locks. These are not.
_TOKEN_KINDS = vocabulary("""
    access refresh auth oauth authorization api bearer session id jwt secret admin master user
    client service app bot allowed provided expected valid raw personal sso csrf webhook gateway
    setup login invite invitation verification registration device worker vault upstream provider
    hf hub huggingface github gh gitlab slack discord telegram copilot notion
""")
# Other maps are named for what they leave out, or hold only the names of headers.
_HEADER_KINDS = vocabulary("request req client raw all incoming outgoing upstream auth http final")
# A name is harmless by its first word (a flag or a count), by its last, or if it says it is masked.
_ASKS = vocabulary("""
    has have is was use uses needs need requires require should can with without no missing num n
    total count show include send log
""")
_MASKED = vocabulary("""
    masked mask redacted hashed hash safe scrubbed sanitized sanitised filtered obfuscated
    truncated short public publishable display preview loggable
""")
_DESCRIBES = vocabulary("""
    id ids name names count length len size type kind prefix suffix hint fingerprint digest present
    set exists configured status source path file url domain alias label 4 ok at valid index
""")
_WRAPPERS = re.compile(
    r"_(value|str|string|text|raw|plain|plaintext|header|bytes|address)$|(?<=headers)_(dict|map)$"
    r"|(?<=key)_to_\w+$"
)
_HOLDS_A_CREDENTIAL = re.compile(
    r"(?:^auth_headers?|db_pass|api_keys|(?:allowed|access|auth)_tokens|^(?:token|credentials?|oauth)_(?:response|json)"
    r"|^credentials?_data|(?:database|postgres|redis|mongo)_ur[li]|connection_string)$"
)
_LABEL = re.compile(
    r"""(?ix)(?:(?:api|secret|private|access)[ _-]?key|(?:access|refresh|auth|bearer|session|api)
        [ _-]?token|password|bearer|client[ _]secret)\s?[:=\uff1a]?\s*['"`]?$"""
)
# A cause comes next, or whatever lacks the credential.
_NO_LABEL = re.compile(
    r"(?is)^\W*(?:error|failed|cannot)\b.*:\s*$|\b(?:missing|without|no) .{0,20}$"
)


@lru_cache(maxsize=50_000)
def sensitivity(name: str) -> str | None:
    spelt = snake(name)
    if name.isupper() and spelt.endswith("_header"):  # A constant that holds a header's name.
        return None
    if _HOLDS_A_CREDENTIAL.search(spelt) and not is_harmless(spelt):
        return CREDENTIAL
    if name == "META":  # Django's headers.
        return HEADERS
    *before, last = _WRAPPERS.sub("", spelt).split("_")
    if is_harmless("_".join([*before, last])):
        return None
    if last == "key":
        return CREDENTIAL if _KEY_KINDS.intersection(before[-1:]) else None
    if last == "token":
        return CREDENTIAL if _TOKEN_KINDS.issuperset(before[-1:]) else None
    if last == "headers":
        return HEADERS if _HEADER_KINDS.issuperset(before) else None
    if last in ("email", "emails") or spelt.endswith("e_mail"):
        return EMAIL
    return CREDENTIAL if last in _CREDENTIALS else None


@lru_cache(maxsize=50_000)
def is_harmless(name: str) -> bool:
    """Whether a name says that its value only describes something: `key_id`, `masked_token`."""
    words = snake(name).split("_")
    describes = words[-1] in _DESCRIBES and not _HOLDS_A_CREDENTIAL.search(snake(name))
    return words[0] in _ASKS or describes or mentions(name, _MASKED)


def is_secret_setting(name: str) -> bool:
    if re.search("(PUBLIC|PUBLISHABLE|OBJECT|CACHE|PARTITION|SORT|ROUTING)_KEY$", name):
        return False
    return sensitivity(name) == CREDENTIAL or name.endswith(("_KEY", "_TOKEN", "_PASS", "_DSN"))


def announces_a_credential(words: str) -> bool:
    """Whether text ends as in "Using API key: ", so that a credential comes next."""
    return _LABEL.search(words[-40:]) is not None and not _NO_LABEL.search(words[-200:])
