"""The bundled `olora-orders-small`, beside the figures in O-LoRA's repository."""

from record import Record, spread, table
from recorded_runs import by_strategy, metric, study

#: For the first order, on T5-large.
PUBLISHED = {"naive": ("All weights", "67.8"), "lora(alpha=32)": ("One LoRA", "62.9"), "olora": ("O-LoRA", "78.4")}
NAMES = {text: name for text, (name, _) in PUBLISHED.items()} | {"olora(strength=0)": "O-LoRA without its penalty"}
#: The authors' tasks have about 130 updates on average, and the small scenario's have 30.
LONGER = {
    "defaults.limit.train": 1000,
    "orders": {"order-1": ["dbpedia", "amazon", "yahoo", "ag-news"]},
    "probes": [],
}
COLUMNS = ("average", "learning", "forgetting")


def tables(record: Record) -> dict[str, str]:
    short = by_strategy(study(record, "three orders", "olora-orders-small", seeds=[0]))
    long = by_strategy(study(record, "longer", "olora-orders-small", [0], strategies=list(NAMES), overrides=LONGER))
    orders, updates = [], []
    for strategy, (name, published) in PUBLISHED.items():
        runs = sorted(short[strategy], key=lambda run: run.order_name)
        averages = [spread([average]) for average in metric(runs, "average")]
        orders.append([name, published, *averages, *(spread(metric(runs, own)) for own in COLUMNS[1:])])
    for strategy, runs in long.items():
        updates.append([NAMES[strategy], *(spread(metric(runs, own)) for own in COLUMNS)])
    header = ["Exact match, %", "Published average, order 1", "Ours, order 1", "Order 2", "Order 3"]
    longer = table(["Order 1, 125 updates a task", "Average", "Learning", "Forgetting"], updates)
    return {
        "olora": table([*header, "Learning", "Forgetting"], orders),
        "olora-longer": f"{longer}\n\n{record.provenance()}",
    }
