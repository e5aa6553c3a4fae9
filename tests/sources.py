"""What the tests of `gate gen`'s sources share."""

from kernelgate.gen.audit.trials import findings, in_profile, outputs_of
from kernelgate.gen.build import build_case
from kernelgate.gen.registry import operations

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 269060552\n"


def cases_of(source, op):
    """There must be some, so that no loop over them passes by default."""
    assert source.drafts_of(operations()[op]), f"no case of {op}"
    return _cases_if_any(source, op)


def _cases_if_any(source, op):
    operation = operations()[op]
    return [build_case(operation, draft, 0) for draft in source.drafts_of(operation)]


def assert_no_variant_fails(source):
    tried = [
        (case.id, model.name, finding)
        for op, operation in operations().items()
        for case in _cases_if_any(source, op)
        for profile in case.profiles
        for model in in_profile(operation.variants, profile)
        if (outputs := outputs_of(model, case, profile))
        for finding in findings(case.rules[profile], outputs)
    ]
    assert tried
    assert not [trial for trial in tried if not trial[-1].passed]
