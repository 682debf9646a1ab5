"""What a name says about its value: a credential, a header map, an address, or none of them."""

import re
from functools import lru_cache

from tellwhy_lint.facts.names import snake, vocabulary

CREDENTIAL, HEADERS, EMAIL = "a credential", "a whole header map", "an e-mail address"

_CREDENTIALS = vocabulary("""
    password passwd pwd passphrase secret apikey authorization bearer jwt credentials creds cookie
    cookies
""")
# Most keys open a cache or a dictionary. These open an account.
_KEY_KINDS = vocabulary("""
    api secret private access master admin auth upstream provider vendor signing encryption license
    licence service subscription virtual gateway customer live raw plain plaintext webhook write
    hmac role openai ai anthropic openrouter router gemini azure aws stripe groq mistral cohere
    sendgrid
""")
# In a gateway many tokens are pieces of text, and a few are cursors.
_HARMLESS_TOKENS = vocabulary("""
    per first last next prev page pagination continuation cursor sync resume cancel cancellation
    abort stop start end eos bos pad unk sep special max min total input output prompt completion
    context ctx reset lock idempotency text delta current stream streamed
""")
_HARMLESS = vocabulary("""
    has have is was use uses needs need requires require should can with without no missing num n
    count masked mask redacted hashed hash safe scrubbed sanitized sanitised clean cleaned filtered
    allowed obfuscated truncated short public publishable show include send valid invalid verified
""")
_DESCRIBES = vocabulary("""
    id ids name names count length len size type kind prefix suffix hint hash fingerprint digest
    present set exists configured status source path file url domain alias label 4 ok at
""")
_WRAPPERS = re.compile(
    r"_(value|str|string|text|raw|plain|plaintext|header|bytes|address)$|(?<=headers)_(dict|map)$"
)


@lru_cache(maxsize=50_000)
def sensitivity(name: str) -> str | None:
    spelt = snake(name)
    if spelt in ("auth_header", "auth_headers"):
        return CREDENTIAL
    if name == "META":  # Django's headers.
        return HEADERS
    *before, last = _WRAPPERS.sub("", spelt).split("_")
    if _HARMLESS.intersection(before):
        return None
    if last == "key":
        return CREDENTIAL if _KEY_KINDS.intersection(before[-1:]) else None
    if last == "token":
        return None if _HARMLESS_TOKENS.intersection(before) else CREDENTIAL
    if last == "headers":
        return HEADERS
    if last in ("email", "emails") or spelt.endswith("e_mail"):
        return EMAIL
    return CREDENTIAL if last in _CREDENTIALS or spelt.endswith(("db_pass", "api_keys")) else None


def is_harmless(name: str) -> bool:
    """Whether a name says that its value only describes something: `key_id`, `masked_token`."""
    *before, last = snake(name).split("_")
    return last in _DESCRIBES or bool(_HARMLESS.intersection([*before, last]))
