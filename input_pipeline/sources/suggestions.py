"""For a bridge that finds no pairs: the calls that would read the folder, ready to be pasted into a shell."""

import collections
import contextlib
import difflib
import glob
import heapq
import os
import posixpath
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from common.errors import UserError
from input_pipeline.images import BadFile, ImageFile
from input_pipeline.reading import upright_shape
from input_pipeline.sources.contents import Contents
from input_pipeline.sources.files import folder_of, is_image, matching, normalise, size_of, without_the_narrower
from input_pipeline.sources.words import SOURCE, TARGET, split_word, words

PROBES, PARTNERS = 8, 4  # files whose partner is sought, and candidates for each
TRIED_ON = 1000  # files
LEAST_PAIRED = 0.3  # of them; a set may have several kinds of source
DEGRADE = "to make sources from single images, --config.data.degrade=outlines (or another data.degrade)"
_DRAWN = SOURCE | set("a id ids label labels mask masks seg edge edges sketch sketches normal depth".split())
_TOKEN = re.compile(r"\d+|[^\W\d_]+|.", re.DOTALL)


class Guess(NamedTuple):
    flag: str
    source: str  # one pair that it gives
    target: str


def source_flag(name: str, *arguments: str) -> str:
    call = f"{name}({', '.join(map(repr, arguments))})"
    return "--config.data.source=" + (shlex.quote(call) if re.search(r'["$`\\!]', call) else f'"{call}"')


def _tokens(file: str) -> set[str]:
    return {token for token in _TOKEN.findall(file.rpartition(".")[0]) if token.isalnum()}


def _neighbourhoods(files: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """A few files, each with the others that share the rarest parts of its name, the likeliest first."""
    probes = {file: _tokens(file) for file in files[:: -(-len(files) // PROBES)]}
    wanted = set().union(*probes.values())
    holders = collections.defaultdict(list)
    for file in files:
        for token in _tokens(file) & wanted:
            holders[token].append(file)
    for probe, tokens in probes.items():
        shared = [holders[token] for token in sorted(tokens) if len(holders[token]) > 1]
        likeness = {
            file: sum(1 / len(holders[token]) for token in sorted(_tokens(file) & tokens))
            for file in min(shared, key=len, default=[])[: 10 * TRIED_ON]
            if file != probe
        }
        yield probe, heapq.nlargest(TRIED_ON // PROBES, likeness, likeness.__getitem__)


def _own_folder(name: str) -> str:
    """DIV2K_train_HR → DIV2K_*_HR, which also finds the held-out split."""
    if not (word := split_word(name)):
        return glob.escape(name)
    return f"{glob.escape(name[: word.span[0]])}*{glob.escape(name[word.span[1] :])}"


def _patterns(first: str, second: str) -> Iterator[tuple[str, str]]:
    """With wildcards for what two partners share, and as they are where they differ."""
    folders = [normalise(file).split("/")[:-1] for file in (first, second)]
    before = len(os.path.commonprefix(folders))
    after = len(os.path.commonprefix([parts[before:][::-1] for parts in folders]))
    stems, suffixes = zip(*(posixpath.splitext(normalise(posixpath.basename(x))) for x in (first, second)), strict=True)
    tokens = [_TOKEN.findall(stem) for stem in stems]
    blocks = difflib.SequenceMatcher(None, tokens[0], tokens[1], autojunk=False).get_matching_blocks()[:-1]

    def pattern(side: int, block: difflib.Match | None, suffix: str) -> str:
        own = folders[side][before : len(folders[side]) - after]
        parts = ["**"] * bool(before) if folders[0] == folders[1] else ["*"] * before
        parts += [*map(_own_folder, own), *["**"] * bool(after)]
        ends = [tokens[side][: block[side]], tokens[side][block[side] + block.size :]] if block else [tokens[side]]
        return "/".join([*parts, "*".join(glob.escape("".join(end)) for end in ends) + suffix])

    # A separator belongs with the ending that it starts: *_ids, not *ids.
    for block in (*heapq.nlargest(2, blocks, lambda block: block.size), None):
        if block and block.size > 1 and not tokens[0][block.a + block.size - 1].isalnum():
            block = block._replace(size=block.size - 1)
        for ours, theirs in suffixes, (".*", ".*"):
            yield pattern(0, block, ours), pattern(1, block, theirs)


def _votes(file: str, other: str) -> int:
    """For `file` as the source, by the words in which the paths differ."""
    ours, theirs = set(words(file)) - set(words(other)), set(words(other)) - set(words(file))
    return len(ours & _DRAWN) + len(theirs & TARGET) - len(theirs & _DRAWN) - len(ours & TARGET)


def _is_the_source(root: str, file: str, other: str) -> bool:
    """By their words, or else because the source has less in it."""
    votes = _votes(file, other)
    return votes > 0 if votes else (size_of(f"{root}/{file}") or 0) <= (size_of(f"{root}/{other}") or 0)


def guess_pairs(root: str, files: Sequence[str], sources: Collection[str] = (), shown: str = "") -> Guess | None:
    """The call of `pairs` that pairs the most of `files`, tried as `pairs` would. `sources` may settle the sides."""
    near = dict(_neighbourhoods(files))
    tried = files if len(files) <= TRIED_ON else sorted({*near, *(x for others in near.values() for x in others)})
    candidates = (x for probe, others in near.items() for other in others[:PARTNERS] for x in _patterns(probe, other))
    best, most = None, (LEAST_PAIRED * len(tried) / 2, True, True)
    for patterns in dict.fromkeys(candidates):
        if len({re.sub(r"(?<![^/])\d+(?=\*|\.[^/]*$)|(?<=\*)\d+", "", pattern) for pattern in patterns}) == 1:
            continue  # 1*.png and 2*.png would cut through one series of numbers
        sides = without_the_narrower(*(matching(pattern.split("/"), tried, "", True) for pattern in patterns))
        names = sorted(sides[0].keys() & sides[1].keys())
        if len(names) > (0 if sources else 1):
            first, second = (side[names[0]][1:] for side in sides)
            # Among equals, a mask goes with its photograph, and not with another mask in its own folder.
            merit = len(names), bool(_votes(first, second)), folder_of(first) != folder_of(second)
            if merit > most and (not sources or (first in sources) != (second in sources)):
                best, most = [(patterns[0], first), (patterns[1], second)], merit
    if not best:
        return None
    if not (best[0][1] in sources if sources else _is_the_source(root, best[0][1], best[1][1])):
        best.reverse()
    flag = source_flag("pairs", *(f"{(shown or root).rstrip('/')}/{pattern}" for pattern, _ in best))
    return Guess(flag, best[0][1], best[1][1])


def named_pairs(contents: Contents) -> Guess | None:
    """Those whose paths say which is the source and which the target, as DIV2K_LR/X4/1x4 and DIV2K_HR/1 do."""
    files = sorted(contents.relative())
    said = {word for path in {*map(folder_of, files), *files[:TRIED_ON]} for word in words(path)}
    if not (said & SOURCE and said & TARGET and (guess := guess_pairs(str(contents.root), files, shown=contents.path))):
        return None
    source, target = set(words(guess.source)), set(words(guess.target))
    return guess if (source - target) & SOURCE and (target - source) & TARGET else None


def _looks_joined(file: str) -> bool:
    with contextlib.suppress(BadFile):
        height, width = upright_shape(ImageFile(file))
        return width >= 2 * height
    return False


def no_pairs(contents: Contents, cause: str) -> UserError:
    """The likeliest way comes first."""
    joined = f"if each file has a source left of its target, {source_flag('side_by_side', contents.path)}"
    files = sorted([*contents.relative(), *filter(is_image, contents.others)])  # with the arrays beside pictures
    if guess := guess_pairs(str(contents.root), files, shown=contents.path):
        ways = [f"if {guess.source} is the source of {guess.target}, {guess.flag} (sources first)", joined, DEGRADE]
    else:
        apart = "for two folders or patterns of your own, " + source_flag("pairs", "SOURCES", "TARGETS")
        is_wide = _looks_joined(next(iter(contents.images.values())))
        ways = [joined, DEGRADE, apart] if is_wide else [DEGRADE, joined, apart]
    return UserError(f"{cause} Use one of these: {' ; '.join(ways)}")
