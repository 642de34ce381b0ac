"""Static slicing of a module: the top-level statements that can affect the values of some names.

The slice is conservative. A statement is left out only if it binds no name in the slice, cannot
mutate an object that the slice reads, and has no effect on an imported module.
"""

import ast
import functools
import symtable
from collections.abc import Collection, Iterator

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_MAIN_GUARD = "__name__ == '__main__'"
_REFLECTION = {"globals", "locals", "vars", "eval", "exec"}
_READ_ONLY_FUNCTIONS = {"len", "sum", "set", "frozenset", "str", "int", "float", "print", "range"}
_READ_ONLY_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.FormattedValue)


def slice_module(source: bytes, names: Collection[str] | None) -> list[ast.stmt]:
    """Returns the statements that `names` depend on, in order; all of them if `names` is None."""
    statements = list(_normalize_statements(ast.parse(source).body))
    if names is None:
        return statements
    module = _ModuleIndex(statements)
    used_names, selected = set(names), []
    while True:
        affecting = [node for node in statements if module.can_affect(node, used_names)]
        if affecting == selected:
            return selected
        selected = affecting
        for statement in selected:
            if _uses_reflection(statement):
                return statements
            used_names |= _get_global_references(statement) | _get_bound_names(statement)


class _ModuleIndex:
    """Classifies a module's global names by the statements that bind them."""

    def __init__(self, statements: list[ast.stmt]) -> None:
        self._bindings: dict[str, list[ast.stmt]] = {}
        for statement in statements:
            for name in _get_bound_names(statement):
                self._bindings.setdefault(name, []).append(statement)

    def can_affect(self, statement: ast.stmt, used_names: set[str]) -> bool:
        bound_names = _get_bound_names(statement)
        if bound_names & used_names or "*" in bound_names:
            return True
        for code in self._find_executed_code(statement):
            if _uses_reflection(code) or self._mutates_import(code):
                return True
            for node in ast.walk(code):
                if isinstance(node, ast.Global) and used_names.intersection(node.names):
                    return True
            if used_names.intersection(self._find_mutable_references(code)):
                return True
        return False

    def _find_executed_code(self, statement: ast.stmt) -> list[ast.AST]:
        """Returns what importing runs of `statement`, and the definitions that this may call."""
        executed, visited_names = list(_get_import_time_code(statement)), set()
        if not _may_call(statement):
            return executed
        for code in executed:  # grows as references are followed
            for name in _get_global_references(code) - visited_names:
                visited_names.add(name)
                executed += self._bindings.get(name, [])
        return executed

    def _is_bound_by(self, name: str, kinds: tuple[type, ...]) -> bool:
        return all(isinstance(binding, kinds) for binding in self._bindings.get(name, []))

    def _is_import(self, name: str) -> bool:
        """Whether `name` may be an imported object, directly or as an alias."""
        return any(
            any(isinstance(node, ast.alias) for node in _walk_scope(binding))
            or isinstance(getattr(binding, "value", None), ast.Name | ast.Attribute)
            for binding in self._bindings.get(name, [])
        )

    def _is_constant(self, name: str) -> bool:
        values = (getattr(binding, "value", binding) for binding in self._bindings.get(name, []))
        literal_nodes = ast.Constant | ast.Tuple | ast.UnaryOp | ast.unaryop | ast.Load
        return all(isinstance(node, literal_nodes) for value in values for node in ast.walk(value))

    def _mutates_import(self, code: ast.AST) -> bool:
        """Whether `code` has a statement such as `np.random.seed(0)` or `os.environ[key] = ...`."""
        for node in ast.walk(code):
            targets = []
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                is_setter = _get_root_name(node.value) in ("setattr", "delattr")
                targets = node.value.args[:1] if is_setter else [node.value]
            elif isinstance(node, ast.Attribute | ast.Subscript) and not _is_load(node):
                targets = [node]
            if any(self._is_import(_get_root_name(target)) for target in targets):
                return True
        return False

    def _find_mutable_references(self, code: ast.AST) -> Iterator[str]:
        """Yields the globals that `code` may mutate, or alias so that other code can."""
        parents = {child: node for node in ast.walk(code) for child in ast.iter_child_nodes(node)}
        global_names = _get_global_references(code)
        for node in ast.walk(code):
            if not (isinstance(node, ast.Name) and _is_load(node) and node.id in global_names):
                continue
            if self._is_constant(node.id) or self._is_bound_by(
                node.id, (ast.Import, ast.ImportFrom)
            ):
                continue
            access: ast.AST = node
            while isinstance(parents.get(access), ast.Attribute | ast.Subscript):
                access = parents[access]
            if not self._is_read_only(node, access, parents.get(access)):
                yield node.id

    def _is_read_only(self, name: ast.Name, access: ast.AST, parent: ast.AST | None) -> bool:
        """Whether `parent` only reads `access`, which is `name` or an attribute or item of it."""
        if not _is_load(access):
            return False
        if isinstance(parent, _READ_ONLY_OPERATIONS):
            return True
        if isinstance(parent, ast.Call) and _get_root_name(parent) in _READ_ONLY_FUNCTIONS:
            return isinstance(parent.func, ast.Name) and parent.func.id not in self._bindings
        if access is not name or not self._is_bound_by(name.id, _DEFINITIONS):
            return False
        # A function's body is analyzed separately, so it is safe to call, subclass or wrap it.
        if isinstance(parent, ast.Call):
            return parent.func is name or self._is_import(_get_root_name(parent))
        return parent is None or isinstance(parent, _DEFINITIONS)


def _normalize_statements(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Gives each imported name a statement, and drops repeated imports and `__main__` blocks."""
    latest_bindings: dict[str, str] = {}
    for statement in statements:
        pieces = [statement]
        if isinstance(statement, ast.Import):
            pieces = [ast.Import([alias]) for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            module, level = statement.module, statement.level
            pieces = [ast.ImportFrom(module, [alias], level) for alias in statement.names]
        elif isinstance(statement, ast.If) and ast.unparse(statement.test) == _MAIN_GUARD:
            pieces = statement.orelse
        for piece in pieces:
            text, names = ast.unparse(piece), _get_bound_names(piece)
            is_import = isinstance(piece, ast.Import | ast.ImportFrom)
            if not (is_import and all(latest_bindings.get(name) == text for name in names)):
                yield piece
            latest_bindings |= dict.fromkeys(names, text)


def _walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, without the insides of definitions and comprehensions' variables."""
    yield node
    if not isinstance(node, (*_DEFINITIONS, ast.Lambda, ast.comprehension)):
        for child in ast.iter_child_nodes(node):
            yield from _walk_scope(child)


def _get_bound_names(statement: ast.stmt) -> set[str]:
    names = set()
    for node in _walk_scope(statement):
        if isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Name) and not _is_load(node):
            names.add(node.id)
        elif isinstance(node, (*_DEFINITIONS, ast.MatchAs, ast.MatchStar)) and node.name:
            names.add(node.name)
    return names


@functools.lru_cache(2**12)
def _get_global_references(code: ast.AST) -> set[str]:
    """Returns the global names that `code` reads, in any nested scope."""
    tables, names = [symtable.symtable(ast.unparse(code), "<plugin>", "exec")], set()
    for table in tables:  # grows by the nested scopes
        is_function = isinstance(table, symtable.Function)
        for symbol in table.get_symbols():
            if symbol.is_referenced() and (symbol.is_global() or not is_function):
                names.add(symbol.get_name())
        tables += table.get_children()
    return names


def _get_import_time_code(statement: ast.stmt) -> Iterator[ast.AST]:
    """Yields the parts of `statement` that run at import, which excludes a function's body."""
    if isinstance(statement, _FUNCTIONS):
        defaults = filter(None, [*statement.args.defaults, *statement.args.kw_defaults])
        yield from statement.decorator_list
        yield from (default for default in defaults if _may_call(default))
    elif isinstance(statement, ast.ClassDef):
        yield from (*statement.decorator_list, *statement.bases)
        for member in statement.body:
            yield from _get_import_time_code(member)
    else:
        yield statement


def _may_call(code: ast.AST) -> bool:
    """Whether running `code` can call a function: directly, as a decorator, or by subclassing."""
    calling_nodes = (ast.Call, ast.With, ast.For, *_DEFINITIONS)
    return any(isinstance(node, calling_nodes) for node in ast.walk(code))


def _uses_reflection(code: ast.AST) -> bool:
    return bool(_get_global_references(code) & _REFLECTION) or "sys.modules" in ast.unparse(code)


def _get_root_name(node: ast.AST) -> str:
    """Returns `a` for an expression such as `a.b[c](d)`, and "" if it starts with no name."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _is_load(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)
