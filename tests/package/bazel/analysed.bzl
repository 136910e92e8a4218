"""A rule that builds nothing, and fails unless its dependencies resolve and are visible."""

analysed = rule(
    implementation = lambda ctx: [],
    attrs = {"deps": attr.label_list()},
)
