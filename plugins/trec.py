"""The source `trec`: a test collection as TREC publishes one, in a file each of documents, topics and judgements."""

import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from clforget import Source, UserError, hookimpl, option

#: These files are SGML, in which a text may say x<y.
NO_TAG = re.compile(rb"<(?![/?!]?[\w-][^<>]*>)")


class Trec(Source):
    """A split train, with a query and a document for each judgement above 0, and a split corpus."""

    name = "trec"

    documents: str = option("documents.xml", "has a <doc> for each, with <docno> and <text>")
    topics: str = option("topics.xml", "has a <top> for each query, with <num> and <title>")
    qrels: str = option("qrels.txt", "has a topic, an unused field, a document and its relevance on each line")
    by_position: bool = option(False, "the judgements count the topics from 1, as Cranfield's do, and ignore <num>")

    def read(self, folder: Path) -> dict[str, Any]:
        documents = dict(_records(folder / self.documents, "doc", "docno", "text"))
        topics = _records(folder / self.topics, "top", "num", "title")
        queries = {str(n) if self.by_position else key: text for n, (key, text) in enumerate(topics, 1)}
        judged = []
        for number, line in enumerate((folder / self.qrels).read_text("utf-8-sig", "replace").splitlines(), 1):
            match line.split():
                case []:
                    continue
                case [topic, _, document, grade] if topic in queries and grade.removeprefix("-").isdecimal():
                    if document not in documents:
                        raise UserError(f"{self.qrels}: line {number} judges {document}, which {self.documents} lacks.")
                    judged += [(queries[topic], documents[document])] * (int(grade) > 0)
                case _:
                    raise UserError(f"{self.qrels}: line {number} is not a known topic, 0, a document and a number.")
        pairs = [{"query": query, "document": document} for query, document in judged]
        return {"train": pairs, "corpus": {"document": list(documents.values())}}


def _records(file: Path, tag: str, key: str, content: str) -> list[tuple[str, str]]:
    from bs4 import BeautifulSoup  # slow to import

    def text(record: Any, name: str) -> str:
        if not (found := record.find_all(name)):
            raise UserError(f"{file.name}: a <{tag}> has no <{name}>.")
        # In TREC's own topics no field is closed, so each holds the next.
        parts = (part for field in found for part in field.find_all(string=True, recursive=tag == "doc"))
        return " ".join(" ".join(parts).split()).removeprefix("Number: ").removeprefix("Topic: ")

    with warnings.catch_warnings(action="ignore"):  # it asks for a parser of XML, which unclosed fields would stop
        records = BeautifulSoup(NO_TAG.sub(b"&lt;", file.read_bytes()), "html.parser").find_all(tag)
    return [(text(record, key), text(record, content)) for record in records]


@hookimpl
def register_sources(register: Callable[[type[Source]], None]) -> None:
    register(Trec)
