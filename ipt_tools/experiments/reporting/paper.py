"""The results that the paper reports (arXiv 2204.03410), in percent. None is measured here."""

from ipt_tools.experiments.tables import Column, PaperProtocol, Row, make_columns

B32 = "ViT-B-32"
B16 = "ViT-B-16"
L14 = "ViT-L-14"
EMBEDDING_DIMS = {B32: 512, B16: 512, L14: 768}

COLUMNS = {
    "table1": make_columns("cifar100", "PHI", 5, 10, 25)
    + make_columns("cars", "PHI", 7, 14, 49)
    + make_columns("flowers", "PHI", 3, 17),
    "table2": make_columns("cifar100", "PHI", 5, 10) + make_columns("cifar100", "PNI", 5, 10, 50),
    "table3": make_columns("imagenet100", "PHI", 5, 10)
    + make_columns("imagenet1000", "PHI", 5, 10),
    "table4": [Column("cifar100", PaperProtocol("PNI", 1), count) for count in (1, 10, 100)],
    "table5": make_columns("cifar100", "PNI", 10, 50),
}

# The keys are (table, metric), and then (method, backbone). Each list is in the order of `COLUMNS`,
# and is shorter if the paper has no result for the last columns.
RESULTS: dict[tuple[str, str], dict[tuple[str, str], list[float]]] = {
    ("table1", "AIA"): {
        ("baseline", B32): [78.05, 75.61, 68.37, 72.97, 69.37, 60.64, 93.69, 88.29],
        ("ipt", B32): [80.54, 80.08, 79.22, 80.81, 80.23, 80.01, 93.74, 94.42],
        ("l2p", B16): [79.56, 76.72, 73.88, 78.35, 76.60, 67.43, 93.33, 78.23],
        ("l2p-ipt", B16): [81.47, 79.73, 79.42, 83.34, 82.41, 83.32, 92.21, 93.20],
    },
    ("table1", "final"): {
        ("baseline", B32): [72.14, 68.28, 57.96, 63.25, 56.22, 43.19, 90.19, 81.40],
        ("ipt", B32): [75.45, 75.11, 74.75, 75.76, 75.14, 74.18, 90.96, 92.39],
        ("l2p", B16): [74.24, 70.93, 65.33, 68.59, 65.78, 52.41, 88.86, 57.20],
        ("l2p-ipt", B16): [76.70, 74.64, 74.36, 78.08, 76.68, 76.51, 88.81, 90.10],
        ("joint", B32): [77.89] * 3 + [80.39] * 3 + [94.96] * 2,
        ("l2p-joint", B16): [83.91] * 3 + [83.18] * 3 + [96.01] * 2,
    },
    ("table1", "CDR"): {
        ("baseline", B32): [7, 12, 26, 17, 22, 37, 2, 6],
        ("ipt", B32): [7, 6, 7, 4, 6, 8, 1, 1],
        ("l2p", B16): [7, 11, 20, 19, 20, 32, 3, 34],
        ("l2p-ipt", B16): [6, 7, 7, 3, 4, 4, 2, 1],
    },
    ("table2", "AIA"): {
        ("icarl", B16): [58.18, 52.78, 71.45, 66.01, 57.08],
        ("ucir", B16): [62.98, 60.56, 63.77, 58.65, 56.76],
        ("bic", B16): [57.86, 53.28, 73.30, 68.89, 62.19],
        ("dytox", B16): [76, 75.82, 77.42, 77.03, 75.12],
        ("l2p", B16): [79.56, 76.72, 83.42, 80.17, 70.20],
        ("l2p", L14): [86.90, 85.54, 88.60, 84.28, 77.80],
        ("ipt", B16): [82.32, 82.1, 83.12, 83.30, 84.25],
        ("ipt", L14): [87.73, 87.45, 88.62, 87.83, 89.09],
    },
    ("table2", "FR"): {
        ("icarl", B16): [31.88, 33.1],
        ("ucir", B16): [18.3, 22.34],
        ("bic", B16): [31.22, 31.5],
        ("dytox", B16): [6.77, 8.30],
        ("l2p", B16): [4.86, 6.42],
        ("l2p", L14): [2.86, 2.48],
        ("ipt", B16): [0.047, 0.187],
        ("ipt", L14): [-0.4, -0.46],
    },
    ("table3", "AIA"): {
        ("icarl", B16): [66.56, 62.0, 53.34, 42.78],
        ("ucir", B16): [72.15, 68.82, 66.45, 62.34],
        ("bic", B16): [70.98, 66.34, 43.45, 42.29],
        ("dytox", B16): [78.53, 76.44, 71.80, 69.54],
        ("l2p", B16): [76.63, 75.92, 77.13, 75.51],
        ("l2p", L14): [75.62, 71.49, 79.64, 75.31],
        ("ipt", B16): [82.75, 83.22, 79.43, 79.12],
        ("ipt", L14): [85.64, 85.98, 83.37, 83.10],
    },
    ("table3", "FR"): {
        ("icarl", B16): [42.4, 42.36, 25.03, 31.56],
        ("ucir", B16): [30.12, 31.56, 22.18, 25.41],
        ("bic", B16): [25.14, 30.14, 29.14, 33.71],
        ("dytox", B16): [7.56, 8.34, 4.30, 6.37],
        ("l2p", B16): [0.44, 2.44, 1.41, 2.09],
        ("l2p", L14): [0.88, 2.6, 0.37, 3.42],
        ("ipt", B16): [0.56, 0.73, -0.90, -0.74],
        ("ipt", L14): [0.16, 0.04, -0.41, 0.31],
    },
    ("table4", "share"): {
        ("0-examples", B32): [0.00, 0.01, 0.13],
        ("1-examples", B32): [0.00, 0.03, 0.26],
        ("5-examples", B32): [0.01, 0.08, 0.79],
        ("10-examples", B32): [0.01, 0.15, 1.45],
        ("40-examples", B32): [0.05, 0.54, 5.41],
    },
    ("table5", "AIA"): {("ipt", B16): [82.07, 82.19], ("asl", B16): [80.14, 78.46]},
    ("table5", "final"): {("ipt", B16): [73.59, 73.49], ("asl", B16): [72.00, 68.21]},
}


def get_result(table_name: str, metric: str, row: Row, column: Column) -> float | None:
    """The paper's value of `metric` in a cell of its table, or None if it reports none."""
    paper_metric = metric.partition("-")[0]  # The paper's one FR serves FR-all and FR-own.
    values_by_row = RESULTS.get((table_name, paper_metric), {})
    values = values_by_row.get((row.method.paper, row.backbone), [])
    return dict(zip(COLUMNS.get(table_name, []), values, strict=False)).get(column)
