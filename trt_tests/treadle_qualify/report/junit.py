"""A result as JUnit XML, with a case for each stage and each gate."""

from xml.etree import ElementTree

from treadle_qualify.report.terminal import explain, printable
from treadle_qualify.result import Result


def render(result: Result) -> str:
    suite = ElementTree.Element("testsuite", name=result.title, timestamp=result.started.isoformat(timespec="seconds"))

    def add(kind: str, name: str, seconds: float, said: str, problem: str | None) -> None:
        case = ElementTree.SubElement(suite, "testcase", classname=kind, name=name, time=f"{seconds:.3f}")
        if problem is not None:
            tag = "failure" if kind == "gate" else "error"
            ElementTree.SubElement(case, tag, message=problem.partition("\n")[0]).text = problem
        ElementTree.SubElement(case, "system-out").text = said

    for stage in result.stages:
        add("stage", stage.name, stage.seconds, "\n".join(stage.commands), stage.error)
    if result.error and not any(stage.error for stage in result.stages):
        add("stage", "pipeline", 0, "", result.error)
    for verdict in result.verdicts:
        add("gate", verdict.gate, 0, explain(verdict), None if verdict.passed else explain(verdict))
    for attribute, path in (("tests", "testcase"), ("failures", "*/failure"), ("errors", "*/error")):
        suite.set(attribute, str(len(suite.findall(path))))
    suite.set("time", f"{sum(stage.seconds for stage in result.stages):.3f}")
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + printable(ElementTree.tostring(root, encoding="unicode")) + "\n"
