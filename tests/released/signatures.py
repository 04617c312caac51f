"""Rust's types as text, from rustdoc's JSON. Paths are cut to their last name, and parameters have none."""

from typing import Any

Json = Any


class Signatures:
    def __init__(self) -> None:
        self.mentioned: list[int] = []
        """The items that the text so far has named."""

    def name(self, path: Json) -> str:
        return path["path"].split("::")[-1]

    def path(self, path: Json) -> str:
        self.mentioned.append(path["id"])
        match path["args"]:
            case None:
                return self.name(path)
            case {"parenthesized": call}:
                return self.name(path) + self.call(call["inputs"], call["output"])
            case {"angle_bracketed": {"args": arguments, "constraints": constraints}}:
                equal = [f"{it['name']} = {self.argument(it['binding']['equality'])}" for it in constraints]
                return self.name(path) + bracketed([*map(self.argument, arguments), *equal])
        raise ValueError(f"an unknown form of path: {path}")

    def argument(self, argument: Json) -> str:
        match argument:
            case {"type": inner}:
                return self.type(inner)
            case {"lifetime": text} | {"const": {"expr": text}}:
                return text
        raise ValueError(f"an unknown form of argument: {argument}")

    def type(self, found: Json) -> str:
        match found:
            case {"primitive": name} | {"generic": name}:
                return name
            case {"resolved_path": path}:
                return self.path(path)
            case {"tuple": parts}:
                return self.call(parts, None)
            case {"slice": inner}:
                return f"[{self.type(inner)}]"
            case {"array": {"type": inner, "len": length}}:
                return f"[{self.type(inner)}; {length}]"
            case {"borrowed_ref": {"lifetime": lifetime, "is_mutable": is_mutable, "type": inner}}:
                return "&" + " ".join(filter(None, [lifetime, "mut" * is_mutable, self.type(inner)]))
            case {"impl_trait": bounds}:
                return f"impl {self.bounds(bounds)}"
            case {"dyn_trait": {"traits": traits, "lifetime": lifetime}}:
                return "dyn " + " + ".join(filter(None, [*(self.path(it["trait"]) for it in traits), lifetime]))
            case {"function_pointer": {"sig": signature}}:
                return f"fn{self.function(signature)}"
            case {"qualified_path": {"self_type": owner, "name": name}}:
                return f"{self.type(owner)}::{name}"
        raise ValueError(f"an unknown form of type: {found}")

    def bounds(self, bounds: Json) -> str:
        traits = [self.path(it["trait_bound"]["trait"]) for it in bounds if "trait_bound" in it]
        return " + ".join(traits + [it["outlives"] for it in bounds if "outlives" in it])

    def generics(self, generics: Json) -> str:
        parts = []
        for parameter in generics["params"]:
            match parameter["kind"]:
                case {"const": {"type": inner}}:
                    parts.append(f"const {parameter['name']}: {self.type(inner)}")
                case {"type": {"is_synthetic": False, "bounds": bounds}}:
                    parts.append(": ".join(filter(None, [parameter["name"], self.bounds(bounds)])))
                case {"lifetime": _}:
                    parts.append(parameter["name"])
        clauses = [it["bound_predicate"] for it in generics["where_predicates"] if "bound_predicate" in it]
        return bracketed(parts + [f"{self.type(it['type'])}: {self.bounds(it['bounds'])}" for it in clauses])

    def function(self, signature: Json) -> str:
        return self.call([kind for _, kind in signature["inputs"]], signature["output"])

    def call(self, inputs: Json, output: Json) -> str:
        return f"({', '.join(map(self.type, inputs))})" + (f" -> {self.type(output)}" if output else "")


def bracketed(parts: list[str]) -> str:
    return f"<{', '.join(parts)}>" if parts else ""
