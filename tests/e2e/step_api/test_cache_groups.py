"""A model with one full layer and two windowed ones: the step API counts whole pages, each of which
has a part for every cache group."""

import checkpoints
import pytest
import serving
from serving import CONTEXT, EXTERNAL, PAGE, PAGES, SMALL, Code, admit, prompt, refused, step

WINDOW = 17  # reaches two pages back


@pytest.fixture(scope="module")
def external(lockstep, tmp_path_factory):
    variant = checkpoints.with_windowed_layers(serving.TINY, WINDOW)
    mixed = checkpoints.write(variant, tmp_path_factory.mktemp("mixed"))
    folder = tmp_path_factory.mktemp("rpc")
    with serving.serve(lockstep, mixed, folder, *EXTERNAL, *SMALL) as server:
        yield server


def test_pages_behind_the_windows_are_freed(client, session):
    info = client.info()
    assert (info.total_pages, info.sliding_window) == (PAGES, WINDOW)
    assert info.cache_group_windows == [0, WINDOW, WINDOW]

    reply = session.step(step([(1, 57)], admit=[admit(1, prompt(57), max_tokens=1)]))
    assert reply.available_pages == PAGES - 8
    # 8 parts in the full group, and 3 in each of the others.
    load = client.load()
    assert (load.used_pages, load.available_pages, load.cached_pages) == (5, PAGES - 5, 7)
    assert [sequence.pages for sequence in client.sequences()] == [4]

    session.step(step(release=[1]))
    match = client.match_prefix(prompt(57))
    assert (match.cached_tokens, match.evictable_pages) == (56, 4)  # 7 + 2 + 2 parts


def test_the_page_rule_is_exact_for_a_new_sequence(client, session):
    session.step(step([(1, 57)], admit=[admit(1, prompt(57), max_tokens=1)]))
    session.step(step([(2, 24)], admit=[admit(2, prompt(24, start=100), max_tokens=1)]))
    session.step(step([(3, 8)], admit=[admit(3, prompt(8, start=200), max_tokens=1)]))
    room = client.load().available_pages * PAGE
    session.step(step(admit=[admit(4, prompt(CONTEXT - 1, start=300), max_tokens=1)]))
    with refused(Code.RESOURCE_EXHAUSTED, "needs 8 pages and may have 7"):
        session.step(step([(4, room + 1)]))
    assert session.step(step([(4, room)])).available_pages == 0


def test_other_groups_have_events_of_their_own(client, session):
    session.step(step([(1, 20)], admit=[admit(1, prompt(20), max_tokens=1)]))
    hashes = {}
    for event in client.cache_events():
        if event.kind == event.KIND_SNAPSHOT_END:
            break
        hashes.setdefault((event.kind, event.cache_group), set()).add(event.hash)
    pages = hashes.pop((event.KIND_SNAPSHOT_PAGE, 0))
    assert len(pages) == 2
    assert hashes == {(event.KIND_GROUP_STORED, group): pages for group in (1, 2)}
