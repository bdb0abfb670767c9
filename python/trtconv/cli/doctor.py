"""`trtconv doctor`."""

import typer


def doctor() -> None:
    """Check that the driver, the GPU, TensorRT and our library fit together. The status is 1 if they do not."""
    from trtconv.doctor import examine

    faults = 0
    for finding in examine():
        faults += finding.fault
        print(f"{finding.topic:<14}{'PROBLEM: ' * finding.fault}{finding.state}", flush=True)
        if finding.remedy:
            print(f"{'':<16}{finding.remedy}", flush=True)
    print(f"Problems: {faults}." if faults else "No problem was found.")
    raise typer.Exit(min(faults, 1))
