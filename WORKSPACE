workspace(name = "tidegate")

local_repository(
    name = "rules_cc",
    path = "third_party/rules_cc",
)

load("//third_party:deps.bzl", "tidegate_deps", "tidegate_dev_deps")

tidegate_deps()

tidegate_dev_deps()
