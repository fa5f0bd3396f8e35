"""The API of Hugging Face's Text Generation Inference."""

from serve_app.api.dialect import Dialect
from serve_app.api.dialects.tgi import routes

DIALECT = Dialect(
    [routes.router], routes.error_body, statuses={400: 422, 500: 424}, marker="inputs"
)
