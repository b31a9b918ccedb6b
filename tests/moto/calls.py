"""One call to AWS, and the rules that may run before and after moto serves it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from moto.ec2.models import ec2_backends
from werkzeug import Response

ACCOUNT = "123456789012"


@dataclass
class Call:
    # Such as "DeleteSubnet". For EKS it is the method and the path, with a star in
    # place of each name: "DELETE /clusters/*".
    action: str
    region: str
    parameters: dict[str, Any]

    @property
    def ec2(self) -> Any:
        """moto's own model of the region."""
        return ec2_backends[ACCOUNT][self.region]

    def values(self, prefix: str) -> list[str]:
        """The entries of a list parameter, such as "Subnets.member."."""
        return [v for k, v in self.parameters.items() if k.startswith(prefix)]


# Runs before moto sees the call. If it returns a response, moto is not asked.
Before = Callable[[Call], Response | None]
# Runs only if moto accepted the call, and may change the response.
After = Callable[[Call, Response], None]

BEFORE: dict[str, Before] = {}
AFTER: dict[str, After] = {}


def before(action: str) -> Callable[[Before], Before]:
    return lambda rule: BEFORE.setdefault(action, rule)


def after(action: str) -> Callable[[After], After]:
    return lambda rule: AFTER.setdefault(action, rule)


def refusal(code: str, message: str) -> Response:
    """An error as EC2 words it."""
    error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    body = f"<Response><Errors>{error}</Errors><RequestID>0</RequestID></Response>"
    return Response(body, status=400, mimetype="text/xml")
