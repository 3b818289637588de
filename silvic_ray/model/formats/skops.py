"""Load the estimator in a skops file."""

import io
import json
import re
import zipfile
from typing import Any

from silvic_ray.errors import ModelError

_SCHEMA = "schema.json"
# The types in these models that skops does not trust by default. It distrusts `TreePredictor`
# because its `predict` does not check indexes. We never call it, and `Forest` checks every index.
_TRUSTED = [
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.compose._column_transformer._RemainderColsList",
    "sklearn.utils.validation.check_array",
    "functools.partial",
    # These hold a model's own bytes and its settings. Loading them runs no code from the file.
    *(f"lightgbm.sklearn.LGBM{role}" for role in ("Classifier", "Regressor", "Ranker")),
    *(f"xgboost.sklearn.XGB{role}" for role in ("Classifier", "Regressor", "Ranker")),
    *(f"xgboost.sklearn.XGBRF{role}" for role in ("Classifier", "Regressor")),
    *(f"catboost.core.CatBoost{role}" for role in ("", "Classifier", "Regressor", "Ranker")),
    "lightgbm.basic.Booster",
    "xgboost.core.Booster",
    "collections.OrderedDict",
    # What a fitted search holds beside its estimators.
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.model_selection._split.KFold",
    "sklearn.model_selection._split.StratifiedKFold",
]


def load(data: bytes, is_trusted: bool) -> Any:
    data = _with_plain_trees(data)
    try:
        import skops.io
    except ImportError:
        raise ModelError(
            "reading a skops file needs skops and scikit-learn; install silvic-ray's `skops` extra"
        ) from None
    try:
        trusted = skops.io.get_untrusted_types(data=data) if is_trusted else _TRUSTED
        return skops.io.loads(data, trusted=trusted)
    except ImportError as error:
        raise ModelError(
            f"it needs a library that is not installed ({error}); install it"
        ) from None
    except skops.io.exceptions.UntrustedTypesFoundException:
        others = sorted(set(skops.io.get_untrusted_types(data=data)) - set(_TRUSTED))
        # skops trusts only those private classes that the installed scikit-learn has.
        remedy = (
            "if another version of scikit-learn saved it, install that one and the latest skops"
            if all(re.match(r"(sklearn|_loss)\.", name) for name in others)
            else "or else save only the estimator"
        )
        raise ModelError(
            f"it holds types that are not trusted ({', '.join(others)}); "
            f"give --trust-model if you trust its author; {remedy}"
        ) from None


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
