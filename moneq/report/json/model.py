"""The JSON of `moneq model fit`."""

import json

from moneq.analysis.model.fit import ModelFit


def fit_json(fit: ModelFit) -> str:
    document = {
        "target": fit.model.target,
        "kind": fit.model.kind,
        "rows": len(fit.data.measured),
        "counters": fit.counters,
        "coefficients": {term.name: term.coefficient for term in fit.model.terms},
        "error": fit.model.error,
        "held_out_error": fit.model.held_out_error,
        "group": fit.data.group,
        "groups": fit.group_errors,
        "warnings": fit.warnings,
    }
    return json.dumps(document, indent=2)
