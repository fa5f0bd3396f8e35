"""KoboldAI's API, with the extras of KoboldCpp."""

from serve_app.api.dialect import Dialect
from serve_app.api.dialects.kobold import about, generating, replies

DIALECT = Dialect(
    [about.router, generating.router], replies.error_body, replies.frame, {400: 422, 429: 503}
)
