"""`map(step, batches)` is a loop in native code, where nothing can steer it. A generator expression does the same."""

import ast

from oomless.child.script import syntax

_ITEM = "__oomless_item__"


def _is_a_map(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or getattr(node.func, "id", None) != "map" or node.keywords:
        return False
    return len(node.args) == 2 and not any(isinstance(each, ast.Starred) for each in node.args)


def _binds_map(node: ast.AST) -> bool:
    names = getattr(node, "name", None), getattr(node, "asname", None), getattr(node, "arg", None)
    return "map" in names or (syntax.is_stored(node) and getattr(node, "id", None) == "map")


class _Speller(ast.NodeTransformer):
    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        """A generator expression would not see the names of a class's own body."""
        node.body = [self.visit(each) if isinstance(each, ast.FunctionDef) else each for each in node.body]
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if not _is_a_map(node) or not (syntax.is_place(node.args[0]) or isinstance(node.args[0], ast.Lambda)):
            return node
        function, items = node.args
        step, target = ast.Call(function, [ast.Name(_ITEM, ast.Load())], []), ast.Name(_ITEM, ast.Store())
        if not syntax.may_use_the_gpu(ast.While(step, [], []), self._tree):
            return node
        loop = ast.GeneratorExp(step, [ast.comprehension(target, items, [], 0)])
        return ast.fix_missing_locations(ast.copy_location(loop, node))


def spelled_out(tree: ast.Module) -> ast.Module:
    """Return it with a generator expression for each `map` of steps. It is left as it is."""
    if not any(map(_is_a_map, nodes := syntax.nodes_of(tree))) or any(map(_binds_map, nodes)):
        return tree
    changed: ast.Module = _Speller(tree).visit(syntax.copied(tree))
    return changed
