"""The settings of `jaxllm curate`. `None` disables a rule."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from jaxllm.config import sources
from jaxllm.config.data import DataConfig, Paths
from jaxllm.config.section import Count, Fraction, Location, Positive, Section

# YAML parses `no`, the code of Norwegian, as false.
Language = Annotated[str, BeforeValidator(lambda code: "no" if code is False else code)]
_READER_SETTINGS = ("text_field", "encoding", "format", "csv_quotes")


class RulesConfig(Section):
    """Each limit is named `min_` or `max_`, followed by a metric of `curate/rules.py`."""

    enabled: bool = True
    min_words: Count | None = 20
    max_words: Count | None = None
    max_garbled: Fraction | None = 0.01
    max_links: Fraction | None = 0.6
    max_symbols: Fraction | None = 0.3
    min_word_length: Positive | None = 2
    max_word_length: Positive | None = 15
    max_hashtags: Fraction | None = 0.1
    max_ellipses: Fraction | None = 0.1
    min_alphabetic: Fraction | None = 0.5
    max_repeated_lines: Fraction | None = 0.4
    max_repeated_line_text: Fraction | None = 0.2
    max_top_ngram: Positive | None = 2
    max_repeated_ngrams: Positive | None = 3
    max_bullet_lines: Fraction | None = 0.9
    max_ellipsis_lines: Fraction | None = 0.3
    min_punctuation: Fraction | None = 0.01
    min_stop_words: Count | None = 2
    max_lorem_ipsum: Fraction | None = 0.005


class ClassifierConfig(Section):
    """Positive and negative examples to train on, or a fastText model and the label to score."""

    positive: Paths | None = None
    negative: Paths | None = None
    model: Location | None = None
    label: str | None = None
    threshold: Fraction = 0.5

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        names = {name for name in ("positive", "negative", "model", "label") if getattr(self, name)}
        is_unused = not names and self.threshold == 0.5
        if not is_unused and names not in ({"positive", "negative"}, {"model", "label"}):
            raise ValueError(
                "A classifier takes either `positive` and `negative` files, "
                "or a `model` and its `label`."
            )
        return self


class DedupConfig(Section):
    exact: bool = True
    near: Annotated[float, Field(ge=0.5, le=1)] | None = 0.8
    lines: Count | None = 5


class OverlapConfig(Section):
    files: Paths | None = None
    fields: list[str] | None = None
    words: Annotated[Count, Field(le=100)] = 13


class CurateConfig(Section):
    data: DataConfig = DataConfig()
    html_field: str = "html"
    languages: Annotated[list[Language], Field(min_length=1)] | str | None = None
    rules: RulesConfig = RulesConfig()
    quality: ClassifierConfig = ClassifierConfig()
    harmful: ClassifierConfig = ClassifierConfig()
    overlap: OverlapConfig = OverlapConfig()
    dedup: DedupConfig = DedupConfig()
    boilerplate: bool = True
    mask: list[Literal["email", "phone", "ip"]] = Field(default=["email", "phone", "ip"])
    annotate: bool = False

    @model_validator(mode="after")
    def _reject_training_settings(self) -> Self:
        unused_names = self.data.model_fields_set.difference(_READER_SETTINGS)
        if unused_names:
            raise ValueError(
                f"data.{min(unused_names)} is for training. "
                f"Under data, curation accepts {', '.join(_READER_SETTINGS)}."
            )
        return self

    @classmethod
    def load(cls, source: str | Path | None = None, *arguments: str, **settings: Any) -> Self:
        """Loads the settings. Each argument overrides those before it.

        Args:
            source: The path of a YAML file.
            *arguments: Settings of the form `key=value`.
            **settings: Settings as keywords, with a dictionary for a section.
        """
        file_settings = sources.read_file(source) if source else {}
        overrides = sources.parse_arguments(arguments) | sources.flatten(settings)
        return cls.from_settings(sources.unflatten(file_settings | overrides))
