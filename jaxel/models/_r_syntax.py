"""The equivalents of R's formula syntax, for the error message of an invalid formula."""

import re

EQUIVALENTS = {
    r"(?<!\w)\([^()]*\|": "R's random effects (1 | g) have no equivalent. Pass clusters='g'.",
    r"~[^()]*\|": (
        "For instruments, R's y ~ x + w | x + z is jaxel.models.iv('y ~ x + [w ~ z]', data). For "
        "fixed effects, add C(group)."
    ),
    r"\brelevel\(": "R's relevel(g, 'b') is C(g, Treatment('b')).",
    r"\b(factor|ordered)\(": "R's factor(g) is C(g).",
    r"\bas\.(numeric|integer|double)\(": "R's as.numeric(x) is I(x.astype(float)).",
    r"\bifelse\(": "R's ifelse(test, a, b) is np.where(test, a, b).",
    r"\bcbind\(": (
        "R's cbind(successes, failures) is the proportion of successes, with the number of trials "
        "as sampling_weights=."
    ),
    r"\binteraction\(": "R's interaction(a, b) is a:b.",
    r"\b(ns|s)\(": "For a spline, use bs(x, df=4) or cr(x, df=4).",
    r"(?<!\.)\bcut\(": "R's cut(x, breaks) is pd.cut(x, breaks), with context={'pd': pandas}.",
    r"\b(TRUE|FALSE)\b": "R's TRUE and FALSE are True and False.",
    r"%in%": "R's x %in% c(1, 2) is x.isin([1, 2]).",
    r"(?<![\w.])c\(": "R's c(1, 2) is [1, 2].",
    r"\w\$\w": "R's frame$x is x, with the frame passed as data.",
    r"&&|\|\||!(?!=)": "R's &&, || and ! are &, | and ~, with comparisons in parentheses.",
    r"\([^()]*\^": "Inside a function, write ** for a power.",
}


def explain_r_syntax(formula: str) -> str:
    """Return a sentence for each R construct in `formula`, each with a leading space."""
    code = re.sub(r"""`[^`]*`|'[^']*'|"[^"]*\"""", "_", formula)
    return "".join(f" {text}" for pattern, text in EQUIVALENTS.items() if re.search(pattern, code))
