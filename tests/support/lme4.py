"""What lme4 2.0.6 gives for models of public data: `lmer` by REML, `glmer` by Laplace."""

from tests.support import public

REFERENCES = [
    {
        "data": "sleepstudy",
        "formula": "Reaction ~ Days + (Days | Subject)",
        "family": "gaussian",
        "weights": None,
        "rows": 180,
        "coef": {"(Intercept)": 251.4051048485, "Days": 10.4672859596},
        "se": {"(Intercept)": 6.8245557763, "Days": 1.5457889324},
        "psi": [[612.0897482747, 9.6043354748], [9.6043354748, 35.0716623442]],
        "sigma2": 654.941040682,
        "loglik": -871.8141359792,
        "singular": False,
    },
    {
        "data": "Exam",
        "formula": "normexam ~ sex + standLRT + (standLRT | school)",
        "family": "gaussian",
        "weights": None,
        "rows": 4059,
        "coef": {"(Intercept)": 0.063888828896, "sexM": -0.1757563093, "standLRT": 0.55275380866},
        "se": {"(Intercept)": 0.041672264774, "sexM": 0.03228083233, "standLRT": 0.020158501295},
        "psi": [[0.087955487494, 0.019274915621], [0.019274915621, 0.015138602844]],
        "sigma2": 0.55018493361,
        "loglik": -4651.6050758417,
        "singular": False,
    },
    {
        "data": "Hsb82",
        "formula": "mAch ~ minrty + sx + meanses + sector + cses + (cses | school)",
        "family": "gaussian",
        "weights": None,
        "rows": 7185,
        "coef": {
            "(Intercept)": 13.7999473336,
            "minrtyYes": -2.8269921294,
            "sxMale": 1.2307782819,
            "meanses": 4.0346728552,
            "sectorPublic": -1.7071916658,
            "cses": 1.9211529258,
        },
        "se": {
            "(Intercept)": 0.22249325679,
            "minrtyYes": 0.202010989,
            "sxMale": 0.15910626667,
            "meanses": 0.34351432834,
            "sectorPublic": 0.27780205594,
            "cses": 0.12292114162,
        },
        "psi": [[1.7965651253, -0.013555593146], [-0.013555593146, 0.49799667526]],
        "sigma2": 35.686919495,
        "loglik": -23151.2338451356,
        "singular": False,
    },
    {
        "data": "cheese",
        "formula": "log(VOLUME) ~ DISP + log(PRICE) + (log(PRICE) | RETAILER)",
        "family": "gaussian",
        "weights": None,
        "rows": 5555,
        "coef": {"(Intercept)": 10.4248859044, "DISP": 0.79821883331, "log(PRICE)": -2.2765624177},
        "se": {"(Intercept)": 0.13922621049, "DISP": 0.029959094696, "log(PRICE)": 0.11240787753},
        "psi": [[1.5019035738, -0.92264809739], [-0.92264809739, 0.90036160312]],
        "sigma2": 0.066258589609,
        "loglik": -718.8256644161,
        "singular": False,
    },
    {
        "data": "cheese",
        "formula": "log(VOLUME) ~ DISP + log(PRICE) + (log(PRICE) | RETAILER)",
        "family": "gaussian",
        "weights": "PRICE",
        "rows": 5555,
        "coef": {"(Intercept)": 10.3994122768, "DISP": 0.81680717795, "log(PRICE)": -2.2541115557},
        "se": {"(Intercept)": 0.14048712931, "DISP": 0.030572777211, "log(PRICE)": 0.11273550448},
        "psi": [[1.5179145055, -0.92687839649], [-0.92687839649, 0.89281349866]],
        "sigma2": 0.19283377,
        "loglik": -798.9353426594,
        "singular": False,
    },
    {
        "data": "nclimdiv",
        "formula": (
            "tavg ~ summer + fall + winter + pdsi + phdi + pcpn + zndx + (pcpn + zndx | division)"
        ),
        "family": "gaussian",
        "weights": None,
        "rows": 503616,
        "coef": {
            "(Intercept)": 40.5873796899,
            "summer": 18.3572613195,
            "fall": 4.07237353,
            "winter": -15.1153499538,
            "pdsi": 0.1806447831,
            "phdi": 0.20456463363,
            "pcpn": 3.6644480888,
            "zndx": -3.0260619748,
        },
        "se": {
            "(Intercept)": 0.80766694649,
            "summer": 0.02856970898,
            "fall": 0.028076412344,
            "winter": 0.029573224666,
            "pdsi": 0.010513589294,
            "phdi": 0.0089786042933,
            "pcpn": 0.19427591323,
            "zndx": 0.11982838311,
        },
        "psi": [
            [223.6505151132, -43.9516230376, 26.743716234],
            [-43.9516230376, 12.9172903902, -7.3613193351],
            [26.743716234, -7.3613193351, 4.8859079783],
        ],
        "sigma2": 45.3330221607,
        "loglik": -1678108.2119750944,
        "singular": False,
    },
    {
        "data": "Contraception",
        "formula": "I(use == 'Y') ~ age + I(age^2) + livch + urban + (urban | district)",
        "family": "binomial",
        "weights": None,
        "rows": 1934,
        "coef": {
            "(Intercept)": -1.0649434086,
            "age": 0.0030698507044,
            "I(age^2)": -0.0044920515659,
            "livch1": 0.83272044913,
            "livch2": 0.91429138616,
            "livch3+": 0.92995322514,
            "urbanY": 0.77393076992,
        },
        "se": {
            "(Intercept)": 0.18663129772,
            "age": 0.0093903626207,
            "I(age^2)": 0.00073814134956,
            "livch1": 0.16511893814,
            "livch2": 0.1886741247,
            "livch3+": 0.19019483917,
            "urbanY": 0.16398744944,
        },
        "psi": [[0.38481351985, -0.36180547064], [-0.36180547064, 0.54110506905]],
        "sigma2": 1,
        "loglik": -1180.3053703858,
        "singular": False,
    },
    {
        "data": "grouseticks",
        "formula": "TICKS ~ factor(YEAR) + cHEIGHT + (1 | BROOD)",
        "family": "poisson",
        "weights": None,
        "rows": 403,
        "coef": {
            "(Intercept)": 0.50918141839,
            "factor(YEAR)96": 1.135898437,
            "factor(YEAR)97": -1.0011282418,
            "cHEIGHT": -0.023866266177,
        },
        "se": {
            "(Intercept)": 0.18661723391,
            "factor(YEAR)96": 0.2423876307,
            "factor(YEAR)97": 0.26968624494,
            "cHEIGHT": 0.0030106583621,
        },
        "psi": [[0.90192291062]],
        "sigma2": 1,
        "loglik": -989.037746062,
        "singular": False,
    },
]


def rows(reference, folder):
    """Return the data of one of `REFERENCES`, as a CSV file where it needs no preparing."""
    if reference["data"] == "nclimdiv":
        return public.climate().query("year <= 2016")
    return public.csv_file(reference["data"], folder)


def by_lme4_name(fit):
    """Return the coefficient table, indexed by the terms as lme4 spells them."""
    table = fit.coef_table(clustered=False)
    names = table.term.str.replace(r"[][]", "", regex=True)
    return table.set_axis(names.replace("Intercept", "(Intercept)"))
