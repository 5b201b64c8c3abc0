"""Find the columns that a task reads, by their names."""

from collections.abc import Collection

from hf_dihcl.data.arguments import LABELLED_TEXT_TASKS, DataArguments, Task
from hf_dihcl.data.sources import RawSplit

# A column with a primary name has its role whatever the other columns are. A secondary name must be the only one.
PRIMARY_NAMES = {"text": ["text", "sentence", "content"], "label": ["label", "labels"], "image": ["image", "img"]}
SECONDARY_NAMES = {
    "text": ["utterance", "review", "comment", "message", "document", "query", "question", "prompt", "body"],
    "label": ["category", "class", "intent", "sentiment", "topic", "target", "tags", "score", "rating"],
}
TEXT_PAIR_NAMES = [
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "answer"),
    ("prompt", "completion"),
    ("prompt", "response"),
]
PROMPT_NAMES = [("prompt", "completion"), ("prompt", "response"), ("question", "answer"), ("instruction", "response")]
# These do not suggest that a table of texts has labels.
METADATA_NAMES = {"", "id", "url", "title", "date", "timestamp", "meta", "metadata"}
MAX_LISTED_COLUMN_COUNT = 30


def match_column(split: RawSplit, name: str) -> str | None:
    """Return the column that is called `name`, if need be ignoring case and surrounding spaces.

    Raises:
        ValueError: Several columns match.
    """
    matches = [column for column in split.column_names if column.strip().casefold() == name.strip().casefold()]
    if len(matches) > 1 and (matches := [column for column in matches if column == name]) != [name]:
        raise ValueError(f"{split.source.location} has several columns called {name!r}. Rename all but one.")
    return matches[0] if matches else None


def resolve_columns(split: RawSplit, args: DataArguments, tasks: Collection[Task]) -> dict[str, str]:
    """Return the column of each role. The roles tell apart all of `tasks` but those that differ in their labels.

    Raises:
        ValueError: A column is missing or ambiguous. The message names the flag to set.
    """
    finder = _ColumnFinder(split, args)
    chosen_roles, allows_labels = finder.chosen.keys(), not set(LABELLED_TEXT_TASKS).isdisjoint(tasks)
    has_images = "image" in chosen_roles or (split.image_columns and chosen_roles <= {"label"})
    if Task.IMAGE_CLASSIFICATION in tasks and (has_images or len(tasks) == 1):
        if not split.image_columns or (image := finder.find_column("image")) not in split.image_columns:
            raise ValueError(f"{split.source.location}: the columns of images are only {split.image_columns}.")
        return {"image": image, "label": finder.find_column("label")}

    # Beside a prompt and its completion, a column such as `topic` is only metadata.
    has_label = "label" in chosen_roles or any(match_column(split, name) for name in PRIMARY_NAMES["label"])
    pair = finder.find_pair(("prompt", "completion"), PROMPT_NAMES)
    has_prompts = chosen_roles & {"prompt", "completion"} or (pair and not has_label)
    if Task.PROMPT_COMPLETION in tasks and (has_prompts or len(tasks) == 1):
        return pair or {role: finder.find_column(role) for role in ("prompt", "completion")}

    if allows_labels and (pair := finder.find_pair(("text", "text_pair"), TEXT_PAIR_NAMES)):
        return pair | {"label": finder.find_column("label")}
    text = finder.find_column("text")
    has_other_columns = any(name != text and name.strip().lower() not in METADATA_NAMES for name in split.column_names)
    if Task.CAUSAL_LM in tasks and not (allows_labels and has_other_columns):
        return {"text": text}
    hint = " For texts without labels, set --task causal-lm." * (Task.CAUSAL_LM in tasks)
    second_text = {"text_pair": finder.chosen["text_pair"]} if "text_pair" in chosen_roles else {}
    return {"text": text, **second_text, "label": finder.find_column("label", hint)}


class _ColumnFinder:
    """Gives a role the column that its flag chose, or else one that no flag chose and that has a usual name."""

    def __init__(self, split: RawSplit, args: DataArguments) -> None:
        self.split, self.chosen = split, dict[str, str]()
        for flag, name in vars(args).items():
            if flag.endswith("_column_name") and name:
                role = flag.removesuffix("_column_name")
                if (column := match_column(split, name)) is None or column in self.chosen.values():
                    raise self._build_error(role, f", not {name!r}. Each flag needs a column of its own.")
                self.chosen[role] = column

    def find_column(self, role: str, hint: str = "") -> str:
        """Return the column of `role`, or raise an error that ends in `hint`."""
        if role in self.chosen:
            return self.chosen[role]
        typed_columns = {"image": self.split.image_columns, "label": list(self.split.class_names)}.get(role, [])
        primary, secondary = (self._match_free(names.get(role, [])) for names in (PRIMARY_NAMES, SECONDARY_NAMES))
        if len(candidates := primary[:1] or self._match_free(typed_columns) or secondary) != 1:
            raise self._build_error(role, f".{hint}")
        return candidates[0]

    def find_pair(self, roles: tuple[str, str], name_pairs: list[tuple[str, str]]) -> dict[str, str]:
        """Return the columns of the first of `name_pairs` that agrees with the flags, or nothing."""
        for names in name_pairs:
            pair = {role: match_column(self.split, name) for role, name in zip(roles, names, strict=True)}
            free_columns = self._match_free(list(names))
            agreed = {
                role: column
                for role, column in pair.items()
                if column and (column == self.chosen[role] if role in self.chosen else column in free_columns)
            }
            if len(agreed) == len(roles):
                return agreed
        return {}

    def _match_free(self, names: list[str]) -> list[str]:
        columns = (match_column(self.split, name) for name in names)
        return [column for column in columns if column and column not in self.chosen.values()]

    def _build_error(self, role: str, ending: str) -> ValueError:
        location, names = self.split.source.location, self.split.column_names[:MAX_LISTED_COLUMN_COUNT]
        return ValueError(f"{location}: set --{role}_column_name to one of the columns {names}{ending}")
