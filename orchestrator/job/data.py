"""The job file's `data` section."""

from collections import Counter
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from orchestrator.job.values import Count, Name, Named, Names, NonNegative, Positive, Section, Whole, listed

Finite = Annotated[float, Field(allow_inf_nan=False)]
Transform = Literal["log1p", "none", "standardize"]


def _as_words(value: Any) -> Any:
    values = value if isinstance(value, list | tuple) else () if value is None else [value]
    return [str(one).lower() if isinstance(one, bool) else one for one in values]


class Label(Named):
    #: Its loss is binary cross-entropy, or the squared error.
    type: Literal["binary", "regression"] = "binary"
    #: Of its loss in the sum over all labels.
    weight: NonNegative = 1.0
    #: The values that count as 1, in any letter case.
    positive: Annotated[tuple[Name, ...], BeforeValidator(_as_words)] = ()
    #: Those that count as 0. Otherwise all others do.
    negative: Annotated[tuple[Name, ...], BeforeValidator(_as_words)] = ()
    #: Or 1 from this value on.
    threshold: Finite | None = None

    @model_validator(mode="after")
    def _one_way_to_read_it(self) -> Self:
        if (self.threshold is not None) + bool(self.positive) + (self.type == "regression") > 1:
            raise ValueError("give only one of positive, threshold and type: regression")
        if self.negative and (not self.positive or set(self.positive) & set(self.negative)):
            raise ValueError("negative needs a positive with other values")
        return self


class Buckets(Section):
    #: How many equally full ones, or their boundaries.
    buckets: Annotated[Count, Field(ge=2, le=1000)] | Annotated[tuple[Finite, ...], Field(min_length=1)]

    @model_validator(mode="after")
    def _ascending(self) -> Self:
        if isinstance(self.buckets, tuple) and any(low >= high for low, high in pairwise(self.buckets)):
            raise ValueError("the boundaries must ascend")
        return self

    @property
    def count(self) -> int:
        return self.buckets if isinstance(self.buckets, int) else len(self.buckets) + 1


class Text(Section):
    """How CSV and TSV files are written. What is left out is worked out from each file."""

    #: Between fields. It may be written as an escape: `\t`, `\001`, `\x01` or `\u0001`.
    separator: Name | None = None
    #: The decimal mark.
    decimal: Literal[".", ","] | None = None
    #: As Python names it.
    encoding: Name | None = None
    #: Whether a row names the columns.
    header: bool | None = None
    #: The columns, for a file without a header or in its place.
    names: Names = ()
    #: Further values that count as missing, in files of every format and in Python values.
    missing: Names = ()
    #: If false, a quote is a character like any other.
    quotes: bool = True
    #: Whether quoted values hold line breaks.
    quoted_newlines: bool | None = None
    #: Whether a quote inside a quoted value has a backslash before it, as Spark writes it, instead of being doubled.
    backslash_escapes: bool | None = None
    #: Whether a row may leave out the empty fields at its end.
    short_rows: bool | None = None

    @model_validator(mode="after")
    def _escapes_need_quotes(self) -> Self:
        if self.backslash_escapes and not self.quotes:
            raise ValueError("backslash_escapes is about quoted values, so it needs quotes: true")
        return self


class Data(Section):
    #: Parquet, CSV, TSV, JSON Lines or a Delta table: a file, folder or glob, as a path or an `s3://` address.
    train: Name | None = None
    #: The same, for evaluation.
    eval: Name | None = None
    #: Or hold out this share of `train`, from its end.
    eval_fraction: Annotated[NonNegative, Field(lt=1)] | None = None
    #: A column, or a list of them for several tasks.
    label: Annotated[tuple[Label, ...], BeforeValidator(listed)] = ()
    #: A column that multiplies each sample's loss.
    weight: Name | None = None
    #: The share of the first label's negatives that the data has kept. The loss corrects for it.
    negative_rate: Annotated[Positive, Field(le=1)] = 1.0
    #: Columns of numbers. Null and NaN count as 0; infinity is an error.
    dense: Names = ()
    #: `log1p` is sign(x) * log(1 + abs(x)).
    dense_transform: Transform = "log1p"
    #: By dense column: its own transform, or `{buckets: ...}`.
    transforms: dict[Name, Transform | Buckets] = Field(default_factory=dict)
    #: If false, step k trains on rows k * B to (k + 1) * B.
    shuffle: bool = True
    #: Leave out up to so many, instead of stopping.
    skip_bad_rows: Whole = 0
    #: How CSV and TSV files are written. What is left out is worked out from each file.
    text: Text = Field(default_factory=Text)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.eval and self.eval_fraction:
            raise ValueError("give eval or eval_fraction, not both")
        for key, names in (("dense", self.dense), ("label", [label.name for label in self.label])):
            if twice := [name for name, count in Counter(names).items() if count > 1]:
                raise ValueError(f"{key} lists {twice[0]} twice; remove one")
        if stray := [name for name in self.transforms if name not in self.dense]:
            raise ValueError(f"transforms names {stray[0]}, which is not in dense; add it there")
        if self.negative_rate < 1 and self.label and self.label[0].type != "binary":
            raise ValueError("negative_rate is about the first label, which must be binary")
        return self

    def transform_of(self, column: str) -> Transform | Buckets:
        return self.transforms.get(column, self.dense_transform)

    @property
    def dense_features(self) -> int:
        """What the model gets: a value for each column, or for each of its buckets."""
        return sum(how.count if isinstance(how, Buckets) else 1 for how in map(self.transform_of, self.dense))
