import importlib
import re
import typing

import meshcore
from tests.project import surface
from tests.support import ROOT


def test_the_public_names_and_signatures_are_those_of_the_reference():
    """The page is a promise: a change may add to it, and must keep the rest working."""
    assert surface.render() == surface.PAGE.read_text()


def test_each_public_error_has_its_row_of_advice():
    modules = [importlib.import_module(f"meshcore{suffix}") for suffix in surface.MODULES]
    things = [getattr(module, name) for module in modules for name in module.__all__]
    errors = {
        it.__name__ for it in things if isinstance(it, type) and issubclass(it, meshcore.MeshError)
    }
    assert (
        set(re.findall(r"(?m)^\| `(?:\w+\.)?(\w+)`", (ROOT / "docs/errors.md").read_text()))
        == errors
    )


def test_links_in_the_docs_lead_somewhere_and_the_index_lists_each_page():
    pages, index = sorted((ROOT / "docs").rglob("*.md")), (ROOT / "docs/index.md").read_text()
    unlisted = [it.name for it in pages if f"({it.relative_to(ROOT / 'docs')})" not in index]
    assert unlisted == ["index.md"]
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *pages]:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            text = (page.parent / path if path else page).read_text()
            titles = [
                re.sub(r"[^\w -]", "", it).lower() for it in re.findall(r"(?m)^#+ (.*)", text)
            ]
            assert not anchor or anchor in [it.replace(" ", "-") for it in titles], (page, anchor)


def test_every_type_that_a_public_call_gives_is_public():
    modules = [importlib.import_module(f"meshcore{suffix}") for suffix in surface.MODULES]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    given = {
        (kind, function.__qualname__)
        for thing in public
        for function in surface.functions_of(thing)
        for kind in classes_in(surface.return_type(function))
    }
    assert (meshcore.Stream, "ActorMesh.stream") in given
    ours = {(kind, name) for kind, name in given if kind.__module__.startswith("meshcore")}
    assert {(kind, name) for kind, name in ours if kind not in public} == set()


def classes_in(annotation):
    parts = annotation if isinstance(annotation, list) else typing.get_args(annotation)
    for part in parts:
        yield from classes_in(part)
    if isinstance(kind := typing.get_origin(annotation) or annotation, type):
        yield kind


def test_the_files_that_the_architecture_page_names_are_there():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    assert "server/mailbox.py" in paths
    found = [path for path in paths if any(ROOT.glob(f"meshcore/**/{path}"))]
    assert set(paths) - set(found) == {"native/declarations/"}
