"""Faults of Triton 2.51 that crash or leak, mended in the copy of the core that the build unpacks.

No API reaches them. The wheel's hash has been checked by then, so the offsets are exact. Each
repair maps a processor to the machine code to write at each offset, and has a test that fails
without it.
"""

import platform
import re
from pathlib import Path

# The rate limiter keeps 1,000 spare batches. It frees any more while the batcher holds their lock,
# which corrupts the heap. This makes MAX_PAYLOAD_BUCKET_COUNT about 2**31.
SPARE_BATCHES = {
    "x86_64": {0x2E05B3: "ffffff7f  ; the operand of a movq"},
    "aarch64": {0x2730D4: "eaffafd2  ; mov x10, #0x7fff0000"},
}

# When a step of an ensemble fails before its parallel steps are scheduled, ScheduleSteps uncounts
# requests that it never counted, and goes on to use the request that this has released.
UNSCHEDULED_STEPS = {
    "x86_64": {
        0x1DD007: """
            498b07 80b8b001000000  ; if the ensemble has not failed,
            0f8414feffff           ;     schedule the step
            4c89b570fbffff         ; keep the ensemble's lock
            e91a010000 90909090    ; jump past the count
        """
    },
    "aarch64": {0x1839F4: "f90314aa 31000014  ; mov x25, x20, and branch past the count"},
}

# Once an ensemble has failed, it ignores the steps that were still running. So it never releases
# its request, and their responses pin their models. This counts them, as later cores do, and sends
# the error only once. The new code lies in the padding after the library's own.
LATE_STEPS = {
    "x86_64": {
        0x1DC65F: "e99ce6c900 909090  ; PrepareSteps, given a step, jumps to:",
        0xE7AD00: """
            84c0 0f843c1e36ff         ; if the ensemble has not failed, go on as before
            498b4500 488bb820010000   ; if the step has a response,
            4885ff 7405 e8b3a64bff    ;     delete it
            498b4500 f6801801000001   ; if it was FINAL,
            7405 48836b4001           ;     count the step as ended
            e9632c36ff                ; call FinishEnsemble
        """,
        0x1DDA0D: "e955ecffff  ; after that call, return at once",
        0x1D89F4: "0f856623ca00  ; FinishEnsemble, on a failure, jumps to:",
        0xE7AD60: """
            80bbe001000002 0f84f8dc35ff  ; if response_sent_ is 2, send nothing
            c683e001000002 e977dd35ff    ; make it 2, and send the error
        """,
    }
}


def repair(core: Path) -> None:
    with core.open("r+b") as file:
        for fault in SPARE_BATCHES, UNSCHEDULED_STEPS, LATE_STEPS:
            for offset, listing in fault.get(platform.machine(), {}).items():
                file.seek(offset)
                file.write(bytes.fromhex(re.sub(";.*", "", listing)))
