"""A kind of contract for .importlinter. Its own kinds can only forbid the libraries they name."""

import sys

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output


class Libraries(Contract):
    """Beyond the standard library, a place imports only what its `PLACE: LIBRARY…` line names."""

    allowed = fields.ListField(subfield=fields.StringField())

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        allowed = {line.split(":")[0]: line.split(":")[1].split() for line in self.allowed}
        strays = [
            f"{module} -> {imported}"
            for module in sorted({"moneq", *graph.find_descendants("moneq")})
            for imported in sorted(graph.find_modules_directly_imported_by(module))
            if imported.partition(".")[0] not in ("moneq", *sys.stdlib_module_names)
            if imported not in allowed.get(".".join(module.split(".")[:2]), ())
        ]
        return ContractCheck(kept=not strays, metadata={"strays": strays})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for stray in check.metadata["strays"]:
            output.print_error(stray)
