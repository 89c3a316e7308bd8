"""The tables of `benchmarks.stopping`, whose help defines their columns."""

from collections.abc import Callable
from statistics import geometric_mean, median

from benchmarks.timing import Row, print_table

TABLES = ["wrong", "nist", "invariance", "families", "verdicts"]


def run_of(row: Row) -> tuple[str, str, str]:
    return row["problem"], row["dtype"], row["method"]


def is_wrong(row: Row) -> bool:
    return row["converged"] == row["material"]


def compared(row: Row, old: Row | None) -> Row:
    if old is None:
        return row
    outcome = ("false " if is_wrong(old) else "") + ("success" if old["converged"] else "failure")
    row = row | {"baseline": f"{outcome}, {old['evaluations']}"}
    return row | {"ratio": row["evaluations"] / old["evaluations"]} if outcome == "success" else row


def verdicts(rows: list[Row]) -> Row:
    def share(found: list[Row]) -> str:
        return f"{len(found)} ({len(found) / len(rows):.1%})"

    successes, failures = ([r for r in rows if is_wrong(r) and r["converged"] == which] for which in (True, False))
    line = {"problems": len(rows), "solved": sum(not row["material"] for row in rows)}
    line["false successes"] = share(successes)
    if any(row["convex"] for row in rows):
        line["on convex"] = sum(row["convex"] for row in successes)
    line |= {"false failures": share(failures), "evaluations": geometric_mean(row["evaluations"] for row in rows)}
    if ratios := [row["ratio"] for row in rows if "ratio" in row]:
        line |= {"ratio": geometric_mean(ratios), "over": len(ratios)}
    if costs := [row["cost"] for row in rows if "cost" in row]:
        line |= {"cost": geometric_mean(costs), "median cost": median(costs)}
    return line


def invariance(rows: list[Row]) -> Row:
    return verdicts(rows) | {column: sum(row[column] for row in rows) for column in ("same value", "same verdict")}


def grouped(rows: list[Row], columns: list[str], summary: Callable[[list[Row]], Row] = verdicts) -> list[Row]:
    groups: dict[tuple, list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[column] for column in columns), []).append(row)
    return [dict(zip(columns, key, strict=True)) | summary(groups[key]) for key in sorted(groups)]


def listed(rows: list[Row], *columns: str) -> list[Row]:
    columns = ("problem", *columns, "status", "evaluations", "baseline")
    return [{column: row[column] for column in columns if column in row} for row in rows]


def summarise(rows: list[Row], baseline: list[Row], names: list[str]) -> None:
    old = {run_of(row): row for row in baseline if "change" not in row}
    plain = [compared(row, old.get(run_of(row))) for row in rows if "change" not in row]
    changed = [row for row in rows if "change" in row]
    wrong = sorted(filter(is_wrong, plain + changed), key=lambda row: (row["dtype"], row["status"], row["problem"]))
    pooled = [row | {"half": "both"} for row in plain] if len({row["half"] for row in plain}) > 1 else []
    tables = {
        "wrong": listed(wrong, "size", "bounded", "convex", "half", "dtype", "method", "change", "left"),
        "nist": listed([row for row in plain if "digits" in row], "digits"),
        "invariance": grouped(changed, ["suite", "change"], invariance),
        "families": grouped(
            [r for r in plain if r["family"] and r["method"] == plain[0]["method"]], ["dtype", "method", "family"]
        ),
        "verdicts": grouped(plain + pooled, ["suite", "dtype", "method", "half"]),
    }
    for name in names:
        if tables[name]:
            print_table(tables[name])
