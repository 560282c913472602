"""Ids, category codes or columns that mean one thing in train and another in eval."""

import numpy as np

from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.lines import line_like
from dsource.profiling.audit.registry import APPLIED, CannotTell, Outcomes, Suspicion, check, effect_of, listed
from dsource.profiling.audit.relations import LEAST_EXAMPLES, Relation

_ENCODES = (
    r"\.adapt\(|fit_on_texts|fit_transform|build_vocab|factorize|cat\.codes|get_dummies|return_inverse|\.ngroup\(",
    r"(Encoder|Vectorizer|Tokenizer)\(|enumerate\(|\.index\(|vocab",
)
_FIXES = {
    "ids": "Make the vocabulary once, from train, and encode every split with it.",
    "codes": "Number the categories once, from train, and encode every split with those numbers.",
    "columns": "Fit the encoder once, on train, and give eval the same columns in the same order.",
}


@check("encoding-differs", follows_from=("source-mutated",))
def encoding_differs(evidence: Evidence) -> Outcomes:
    train, held_out = evidence.train, evidence.eval
    if train.epochs and not _has_encoded_features(train):
        return
    if evidence.incomparable or not held_out:
        yield CannotTell(str(evidence.incomparable))
        return
    if min(train.first.count, held_out.first.count) < LEAST_EXAMPLES:
        yield CannotTell("there are too few examples to compare what their values mean")
        return
    for comparison in evidence.comparisons:
        yield APPLIED
        if not comparison.relations:
            yield CannotTell(f"no feature alone is clearly related to {comparison.label} in both splits")
        elif comparison.blames_the_classes:
            yield effect_of("class-numbering")
        elif comparison.different:
            yield _suspicion(comparison.label, comparison.different, held_out)


def _has_encoded_features(train: ModeData) -> bool:
    targets = train.sample.target_paths
    paths = [path for path in train.first.originals.paths if path[0] == "features" and path not in targets]
    return bool(targets) and any(path not in train.sample.pictures for path in paths)


def _suspicion(label: str, different: list[Relation], held_out: ModeData) -> Suspicion:
    codes = [relation for relation in different if relation.kind == "codes"]
    has_ids = any(relation.kind == "ids" and len(relation.terms) > 50 for relation in different)
    # Tokens differ at every place of their row, and naming the places would not help.
    relation = codes[0] if codes and not has_ids else different[0]
    terms = listed(f"{term:g}" if isinstance(term, np.number) else term for term in relation.most_different()[:3])
    message = (
        f"The {relation.kind} of {relation.name} are related to {label} in train and in eval, but not in the same way: "
        f"their effects correlate {relation.correlation:.2f}, where one encoding gives 1. Most changed: {terms}."
    )
    if relation.kind == "codes" and len(codes) > 1:
        message += f" The same holds for {listed(other.name for other in codes[1:])}."
    line = line_like(held_out, *_ENCODES)
    return Suspicion(message, _FIXES[relation.kind], held_out.root.trunk()[0], "eval", line)
