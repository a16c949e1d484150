"""Rows for retrieval."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from clforget.data.cells import as_text
from clforget.data.table import Row

if TYPE_CHECKING:
    from clforget.data.rows import Rows


class Query(str):
    """It is the row's input, so no query is both trained on and scored, whatever its documents."""

    #: To train on: the right one, and perhaps a negative.
    documents: Sequence[str] = ()
    #: To be scored: all that it searches.
    corpus: Sequence[str] = ()

    @classmethod
    def of(cls, text: str, *documents: str, corpus: Sequence[str] = ()) -> Self:
        query = cls(text)
        query.documents, query.corpus = tuple(filter(None, documents)), corpus
        return query


def by_query(rows: Rows) -> Rows:
    """One row for each query, with all of its documents as the target.

    Without a corpus, it searches every document and negative of its file.
    """
    table, merged = rows.table, dict[str, Row]()
    for row in rows.rows:
        first = merged.setdefault(str(row.text), row)
        merged[str(row.text)] = first._replace(target=tuple(dict.fromkeys([*first.target, *row.target])))
    own = (as_text(cell) for column in rows.config.input_columns[1:] for cell in table.columns[table.find(column)])
    relevant = (text for row in merged.values() for text in row.target)
    corpus = list(dict.fromkeys(filter(None, [*(rows.corpus or own), *relevant])))
    return replace(rows, rows=[row._replace(text=Query.of(text, corpus=corpus)) for text, row in merged.items()])
