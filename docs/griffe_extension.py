"""Shows each detector's parameters, in their groups, on the API page."""

import inspect
import pkgutil

import griffe


class GroupedParameters(griffe.Extension):
    def on_class_instance(self, *, cls: griffe.Class, **kwargs) -> None:
        if not cls.docstring or not cls.path.startswith(("skad.detectors.", "skad._parameters.")):
            return
        # A detector's docstring is completed at import, so the source has only a part of it.
        cls.docstring.value = inspect.getdoc(pkgutil.resolve_name(cls.path))
        for at, section in enumerate(cls.docstring.parsed):
            if (section.title or "").endswith(" parameters"):  # not a heading that griffe knows
                text = f"\nParameters\n----------\n{section.value.contents}"
                group = griffe.Docstring(text).parse("numpy", warnings=False)[-1]
                group.title = f"{section.title}:"
                cls.docstring.parsed[at] = group
