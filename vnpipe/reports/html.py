"""Self-contained HTML pages without scripts. Template variables are escaped."""

import base64
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from vnpipe.stores.files import write_text_atomically

_ENVIRONMENT = Environment(  # it caches the compiled templates
    loader=PackageLoader("vnpipe.reports"), autoescape=True, undefined=StrictUndefined
)


def encode_data_uri(image_format: str, data: bytes) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"


def write_page(path: Path, template_name: str, **variables: Any) -> None:
    write_text_atomically(path, _ENVIRONMENT.get_template(template_name).render(variables))
