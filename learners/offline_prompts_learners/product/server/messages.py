"""The bodies of requests and answers, and how a fault in one is worded."""

from typing import Annotated, Any, Self, TypeVar

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, ValidationError, model_validator
from pydantic_core import to_json

from offline_prompts.tables.cells import LARGEST

MAX_BODY = 2**20  # Bytes.
_LONGEST_NAME = 1000
_FAULTS_SHOWN = 5
Body = TypeVar("Body", bound=BaseModel)
Number = Annotated[float, Field(allow_inf_nan=False, gt=-LARGEST, lt=LARGEST)]
Name = Annotated[str, Field(min_length=1, max_length=_LONGEST_NAME)]


class Choose(BaseModel):
    model_config = ConfigDict(extra="forbid")

    attributes: dict[str, Any] | None = Field(None, description="What is known of the user and the query, by name.")
    key: StrictStr | StrictInt | None = Field(None, description="Such as the user's id. It keeps its prompt.")
    allowed: list[StrictStr | StrictInt] | None = Field(None, description="The prompts that may be served.")


class Decision(BaseModel):
    id: str = Field(description="For the feedback.")
    prompt: str
    propensity: float = Field(description="The probability that this prompt had.")
    version: str = Field(description="Of the policy.")


class Feedback(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: Name = Field(description="The decision's.")
    reward: Number | None = None
    sentence: str | None = Field(None, description="What the LLM wrote.")
    metrics: dict[Name, Number | None] | None = Field(None, description="Other outcomes, for costs and guardrails.")

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.reward is None and self.sentence is None and not self.metrics:
            raise ValueError("give a reward, a sentence or metrics")
        return self


class Logged(BaseModel):
    id: str


class Health(BaseModel):
    status: str = Field(description='"ok", or "failing" while the log cannot be written.')
    version: str
    problem: str | None = Field(description="Why the log cannot be written, or a newer policy is not served.")


class Fault(BaseModel):
    detail: str = Field(description="What is wrong, after the name of the field.")


class Direct(APIRoute):
    """A route whose function takes just the request, and calls `parsed`. That is quicker than FastAPI's way."""

    def get_route_handler(self) -> Any:
        return self.endpoint


async def parsed(request: Request, kind: type[Body]) -> Body:
    """The body, which is read only up to the limit."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY:
            raise HTTPException(413, f"body: it is over the limit of {MAX_BODY:,} bytes")
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        faults = error.errors()[:_FAULTS_SHOWN]
        status = 400 if faults[0]["type"] == "json_invalid" else 422
        worded = (f"{'.'.join(map(str, fault['loc']))[:100] or 'body'}: {fault['msg']}" for fault in faults)
        raise HTTPException(status, "; ".join(worded)) from None


def documented(kind: type[BaseModel], *faults: int, fault: type[BaseModel] = Fault) -> dict[str, Any]:
    """The settings that describe a route which calls `parsed`."""
    body = {"required": True, "content": {"application/json": {"schema": kind.model_json_schema()}}}
    return {"openapi_extra": {"requestBody": body}, "responses": {status: {"model": fault} for status in faults}}


def answer(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, media_type="application/json")
