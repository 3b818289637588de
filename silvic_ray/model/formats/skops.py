"""Read the scikit-learn model in a skops file."""

import io
import json
import re
import zipfile
from typing import Any

from silvic_ray.errors import ModelError
from silvic_ray.model.forest import Forest
from silvic_ray.model.formats.sklearn import from_object

_SCHEMA = "schema.json"
# The types in these models that skops does not trust by default. It distrusts `TreePredictor`
# because its `predict` does not check indexes. We never call it, and `Forest` checks every index.
_TRUSTED = [
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.compose._column_transformer._RemainderColsList",
    "sklearn.utils.validation.check_array",
    "functools.partial",
]


def read_skops(data: bytes) -> Forest:
    data = _with_plain_trees(data)
    try:
        import skops.io
    except ImportError:
        raise ModelError(
            "reading a skops file needs skops and scikit-learn; install silvic-ray's `skops` extra"
        ) from None
    try:
        model = skops.io.loads(data, trusted=_TRUSTED)
    except skops.io.exceptions.UntrustedTypesFoundException:
        others = sorted(set(skops.io.get_untrusted_types(data=data)) - set(_TRUSTED))
        # skops trusts only those private classes that the installed scikit-learn has.
        remedy = (
            "if another version of scikit-learn saved it, install that one and the latest skops"
            if all(re.match(r"(sklearn|_loss)\.", name) for name in others)
            else "save only the scikit-learn estimator with skops, "
            "and other libraries' models with save_model()"
        )
        raise ModelError(
            f"it holds types that are not trusted ({', '.join(others)}); {remedy}"
        ) from None
    return from_object(model)


def _with_plain_trees(data: bytes) -> bytes:
    """The file with a dict of arrays in place of each `Tree`, whose layout varies by version."""

    def plain(item: dict[str, Any]) -> Any:
        return item["content"] if item.get("__loader__") == "TreeNode" else item

    copy = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(copy, "w") as target:
        if _SCHEMA not in source.namelist():
            raise ModelError("it is a zip archive, but not a skops file; unpack the model from it")
        target.writestr(_SCHEMA, json.dumps(json.loads(source.read(_SCHEMA), object_hook=plain)))
        for name in set(source.namelist()) - {_SCHEMA}:
            target.writestr(name, source.read(name))
    return copy.getvalue()
