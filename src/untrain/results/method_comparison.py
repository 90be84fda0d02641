"""The result of `compare_methods`."""

from dataclasses import dataclass

from untrain.results import Document, Estimate, TabularDocument

METHODS_FORMAT = "untrain.methods/1"


@dataclass(frozen=True)
class MethodRow(Document):
    """One method's results. All estimates except `u_lira` are means over training runs.

    Attributes:
        name, accuracy: The method's name, and its model's accuracy.
        u_lira, auc, relapse: The AUC of U-LiRA, of membership inference, and of that attack after relearning.
        probe: The accuracy on the records that were passed as `probe`.
        passes, seconds: The cost, in epochs and in time.
        failures: A description of each run that produced no model or a damaged one.
    """

    name: str
    u_lira: Estimate
    auc: Estimate
    relapse: Estimate
    accuracy: Estimate
    probe: Estimate
    passes: Estimate
    seconds: Estimate
    failures: list[str]


@dataclass(frozen=True)
class MethodTable(TabularDocument):
    """result.json of `compare_methods`.

    Attributes:
        forgotten, retained: The sizes of the forget set and the retain set.
        budget, u_lira_models: Each method's compute budget in epochs, and the number of U-LiRA shadow models.
        rows, methods: The results; and, by row name, each method with its settings.
    """

    MAIN_TABLE = "rows"
    DISPLAY_COLUMNS = ("name", "u_lira", "auc", "relapse", "probe", "accuracy", "passes", "seconds")

    format: str
    created: str
    forgotten: int
    retained: int
    budget: float
    u_lira_models: int
    rows: list[MethodRow]
    methods: dict[str, str]
    seed: int
    versions: dict[str, str]

    def __getitem__(self, name: str) -> MethodRow:
        """Return a row by name. "auto" also finds the row `approximate`."""
        rows = {row.name: row for row in self.rows}
        return rows["approximate" if name == "auto" and name not in rows else name]
