"""A client's schema, less each keyword that is known beforehand to be beyond llguidance."""

from fractions import Fraction
from functools import cached_property, partial
from typing import Any

from baton.config.logs import notices
from baton.core.errors import InvalidRequest
from baton.text.schemas import keywords
from baton.text.schemas.cost import Budget, Cost, costliest, either
from baton.text.schemas.formats import BUILT_IN
from baton.text.schemas.one_of import are_disjoint
from baton.text.schemas.references import References, below
from baton.text.schemas.rewrites import rewritten

MAX_DEPTH = 400
"""Each object, list and reference is a level."""
# The time to compile an object grows with the square of this.
MAX_PROPERTIES = 1000
_MOST_ASKED_FOR = 2**20
# For "one or more of these properties", llguidance writes out the object once for each.
_MOST_TO_CHOOSE_FROM = 64
_KNOWN = frozenset(keywords.ENFORCED + keywords.NEVER_ENFORCED)
_LEAF = Cost()
_TOO_COSTLY = "it is too large once it is merged with the keywords beside it"


class Node(dict[str, Any]):
    """A subschema, with only keywords that llguidance knows."""

    def __init__(self, path: str, said: Any = (), source: dict[str, Any] | None = None) -> None:
        """`source` is what the client wrote, and `path` is where."""
        super().__init__(said)
        self.path, self.source = path, {} if source is None else source
        self.origins: dict[str, str] = {}
        """The client's own name for each keyword that was rewritten."""

    def path_of(self, keyword: str) -> str:
        return below(self.path, self.origins.get(keyword, keyword))


def unenforceable(field: str, cause: object) -> InvalidRequest:
    return InvalidRequest(f"{field} cannot be enforced: {cause}", field, "invalid_grammar")


class Schema:
    """Leaving a keyword out only ever lets more values fit. If the schema is strict, it is refused instead."""

    def __init__(self, given: dict[str, Any], field: str, *, strict: bool) -> None:
        self.field, self.strict = field, strict
        self.definitions: dict[str, Node | bool] = {}
        """By the `$ref` that leads to each."""
        self._given, self._budget = given, Budget()
        is_old = "/draft-0" in str(given.get("$schema"))
        self._known = _KNOWN.difference(keywords.SINCE_2019) if is_old else _KNOWN
        self._nodes: dict[int, Node] = {}
        self._pointers: dict[int, str] = {}
        self._costs: dict[int, Cost] = {}
        self._unions: list[Node] = []
        root = self._node(given, "#")
        self.root = root if isinstance(root, Node) else Node("#", {"allOf": [root]})
        self._read(self.root)
        for node in self._unions:
            if "oneOf" in node and (not strict or are_disjoint(node, node.source, self.definitions)):
                _rename_one_of(node)

    def loosen(self, node: Node, keyword: str, cause: str) -> None:
        self._report(node.path_of(keyword), keyword, cause)
        node.pop(keyword, None)
        if keyword in keywords.FOR_THE_REST:
            node[keywords.FOR_THE_REST[keyword]] = True
        elif keyword in keywords.MAY_ADD_PROPERTIES and "properties" in node:
            node.setdefault("additionalProperties", True)  # the formats of calls that are not JSON assume otherwise

    def children(self, node: Node) -> list[Node]:
        """With the target of its `$ref`."""
        found = [each for keyword, value in node.items() for each in keywords.subschemas(keyword, value)]
        found += [self.definitions[node["$ref"]]] if "$ref" in node else []
        return [each for each in found if isinstance(each, Node)]

    def standalone(self, node: Node | bool, *, stubbed: bool = False) -> dict[str, Any]:
        """With the definitions that it needs. If they are `stubbed`, anything fits them."""
        if isinstance(node, bool):
            return {"allOf": [node]}
        if not self.definitions:
            return node
        start = node if stubbed or id(node) not in self._pointers else {"$ref": self._pointers[id(node)]}
        needed: dict[str, Any] = {}
        unseen: list[Any] = [start]
        while unseen:
            if isinstance(schema := unseen.pop(), bool):
                continue
            unseen += [each for keyword, value in schema.items() for each in keywords.subschemas(keyword, value)]
            if "$ref" in schema and (name := schema["$ref"].removeprefix("#/$defs/")) not in needed:
                needed[name] = stubbed or self.definitions[schema["$ref"]]
                unseen.append(needed[name])
        return {**start, "$defs": needed} if needed else start

    @cached_property
    def _references(self) -> References:
        return References(self._given)

    def _report(self, path: str, keyword: str, cause: str) -> None:
        if self.strict:
            raise unenforceable(self.field, f"at {'…' * (len(path) > 200)}{path[-200:]}, {cause}")
        notices.warning("A schema was not strict, so its %s, which cannot be enforced, was left out.", keyword)

    def _read(self, root: Node) -> None:
        """Depth first, as llguidance does. `outer` has the nodes that hand their own value on to this one."""
        unread: list[tuple[Node, int, frozenset[int] | None]] = [(root, 1, frozenset())]
        while unread:
            node, depth, outer = unread.pop()
            if outer is None:
                self._costs[id(node)] = self._afford(node)
            elif id(node) not in self._costs:
                self._costs[id(node)] = _LEAF  # until all that is below it has been read
                if not node:  # or else it was made here, and not from a source
                    self._fill(node)
                outer |= {id(node)}
                if "$ref" in node and id(self.definitions[node["$ref"]]) in outer:
                    self.loosen(node, "$ref", "it leads back to itself, so no text fits it")
                unread.append((node, depth, None))
                for keyword, value in reversed([*node.items()]):
                    inner = [self.definitions[value]] if keyword == "$ref" else [*keywords.subschemas(keyword, value)]
                    if inner and depth >= MAX_DEPTH:
                        self.loosen(node, keyword, f"it is over {MAX_DEPTH} levels deep, with references followed")
                    elif inner:
                        is_same = keyword in ("$ref", "allOf") or (keyword in ("anyOf", "oneOf") and len(inner) == 1)
                        step = depth + 1 + isinstance(value, list) + (keyword in keywords.MAP_OF_SCHEMAS)
                        same = outer if is_same else frozenset()
                        unread += [(each, step, same) for each in reversed(inner) if isinstance(each, Node)]

    def _node(self, source: Any, path: str) -> Node | bool:
        """It is filled in later."""
        if isinstance(source, bool):
            return source
        if not isinstance(source, dict):
            self._report(path, "malformed subschema", "a schema must be an object or a boolean")
            return True
        if source.get("not") is True or source.get("not") == {}:
            return False
        if id(source) not in self._nodes:
            self._nodes[id(source)] = Node(path, source=source)
        return self._nodes[id(source)]

    def _fill(self, node: Node) -> None:
        given, node.origins = rewritten(node.source, partial(self._follow_names, node))
        has_type = keywords.is_well_formed("type", given.get("type"))
        types = keywords.types_of(given if has_type else {})
        node |= {key: value for key, value in given.items() if key in self._known and keywords.applies(key, types)}
        for keyword, value in [*node.items()]:
            if cause := _fault(keyword, value):
                self.loosen(node, keyword, cause)
        if max(len(node.get("properties", ())), len(node.get("required", ()))) > MAX_PROPERTIES:
            message = f"{self.field} is too big: an object may have {MAX_PROPERTIES} properties."
            raise InvalidRequest(message, self.field)
        for keyword, value in [*node.items()]:
            path = node.path_of(keyword)
            if keyword in keywords.MAP_OF_SCHEMAS:
                node[keyword] = {name: self._member(node, each, below(path, name)) for name, each in value.items()}
            elif keyword in keywords.LIST_OF_SCHEMAS:
                node[keyword] = [self._node(each, below(path, index)) for index, each in enumerate(value)]
            elif keyword in keywords.ONE_SCHEMA:
                node[keyword] = self._node(value, path)
            elif keyword != "$ref":
                node[keyword] = int(value) if keyword in keywords.COUNTS else value
            elif (found := self._references.follow(value, node.path))[0] is None:
                self.loosen(node, keyword, f"{value!r:.80} leads to nothing within the schema")
            else:
                node[keyword] = self._define(self._node(*found))
        if "oneOf" in node:
            self._unions.append(node)
        if _is_too_wide_a_choice(node):
            self.loosen(node, "minProperties", f"it is among more than {_MOST_TO_CHOOSE_FROM} optional properties")

    def _member(self, parent: Node, source: Any, path: str) -> Node | bool:
        if not (isinstance(source, dict) and source is parent.source.get("additionalProperties")):
            return self._node(source, path)
        # `propertyNames` has given it to each name. Copies within copies would grow without bound.
        target = self._node(source, below(parent.path, "additionalProperties"))
        return Node(path, {"$ref": self._define(target)})

    def _follow_names(self, node: Node, names: dict[str, Any]) -> Any:
        reference = names["$ref"]
        return self._references.follow(reference, node.path)[0] if isinstance(reference, str) else None

    def _define(self, target: Node | bool) -> str:
        pointer = self._pointers.setdefault(id(target), f"#/$defs/{len(self._pointers)}")
        self.definitions[pointer] = target
        return pointer

    def _afford(self, node: Node) -> Cost:
        """Its cost, after it has lost what would cost too much. That of the nodes below it is known by now."""
        total = self._own_cost(node)
        for keyword in filter(node.__contains__, ("$ref", "enum", "anyOf", "oneOf")):
            cost = self._cost_of_keyword(keyword, node[keyword])
            if merged := self._budget.merge(total, cost) if total else cost:
                total = merged
            else:
                self.loosen(node, keyword, _TOO_COSTLY)
        for index, member in enumerate(node.get("allOf", ())):
            if merged := self._budget.merge(total, self._cost(member)) if total else self._cost(member):
                total = merged
            else:
                self._report(f"{node.path}/allOf/{index}", "allOf", _TOO_COSTLY)
                node["allOf"][index] = True
        return total or _LEAF

    def _own_cost(self, node: Node) -> Cost | None:
        """Of the keywords that llguidance takes together, if it has any."""
        step = abs(Fraction(str(node["multipleOf"]))) if "multipleOf" in node else None
        if step and not self._budget.pay(step):
            self.loosen(node, "multipleOf", "a number so large or so fine takes too long to check")
            step = None
        own = [keyword for keyword in node if keyword not in keywords.APPLICATORS and keyword != "enum"]
        inner = [self._cost(each) for keyword in own for each in keywords.subschemas(keyword, node[keyword])]
        size = 1 + sum(cost.size for cost in inner)
        return Cost(size, 1, size, costliest([step, *(cost.step for cost in inner)])) if own else None

    def _cost_of_keyword(self, keyword: str, value: Any) -> Cost:
        if keyword == "enum":
            return Cost(len(value), len(value), len(value))
        if keyword != "$ref":
            return either([self._cost(branch) for branch in value])
        target = self._cost(self.definitions[value])
        return Cost(1, target.branches, target.inlined_size, target.step)

    def _cost(self, node: Node | bool) -> Cost:
        return self._costs.get(id(node), _LEAF)


def _fault(keyword: str, value: Any) -> str:
    if keyword in keywords.NEVER_ENFORCED:
        return "that keyword is not supported"
    if not keywords.is_well_formed(keyword, value):
        return f"{value!r:.80} is not a value that it can have"
    if keyword == "format" and value not in BUILT_IN:
        return f"the format {value!r:.80} is not known"
    if keyword in ("minLength", "minItems", "minProperties") and value > _MOST_ASKED_FOR:
        return f"it may be {_MOST_ASKED_FOR} at most"
    return ""


def _is_too_wide_a_choice(node: Node) -> bool:
    required = node.get("required", ())
    return (
        node.get("minProperties", 0) > len(required)
        and "maxProperties" not in node
        and len(node.get("properties", {}).keys() - required) > _MOST_TO_CHOOSE_FROM
    )


def _rename_one_of(node: Node) -> None:
    """In its place, since the order of keywords sets the order of properties."""
    if "anyOf" in node:
        node["allOf"] = [*node.get("allOf", ()), Node(node.path, {"anyOf": node.pop("oneOf")})]
    else:
        renamed = {"anyOf" if keyword == "oneOf" else keyword: value for keyword, value in node.items()}
        node.clear()
        node.update(renamed)
