"""The report of an export, which has no kernels and no prices to show."""

from pathlib import PurePath

from attnfuse.rewriter.report import Report, fold


class ExportReport(Report):
    def __str__(self) -> str:
        if not self.sites:
            return super().__str__()
        rows = [("module", "sites", "source", "exported as", "reason")]
        for label, (site, *more) in fold(self.sites):
            source = PurePath(site.source).name or "-"
            rows.append((label, str(1 + len(more)), source, site.kernel or "decomposed", site.reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        whole = sum(bool(site.kernel) for site in self.sites)
        total = f"{len(self.sites)} looked at, {whole} as one operator, {len(self.sites) - whole} decomposed"
        return "\n".join([*lines, total])
