"""Line a fit up with lme4's reference figures."""


def by_lme4_name(fit):
    """Return the coefficient table, indexed by the terms as lme4 spells them."""
    table = fit.coef_table()
    names = table.term.str.replace(r"[][]", "", regex=True)
    return table.set_axis(names.replace("Intercept", "(Intercept)"))
