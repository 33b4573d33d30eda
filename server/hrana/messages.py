"""Defines Hrana's requests and answers. As the protocol demands, unknown fields are ignored."""

from typing import Annotated

from msgspec import Meta, Raw, Struct

SqlId = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
StepNumber = Annotated[int, Meta(ge=0)]


class Message(Struct, gc=False):
    """Is the base of every structure of the protocol."""


class NullValue(Message, tag="null"):
    """Stands for NULL."""


class IntegerValue(Message, tag="integer"):
    """Holds a 64-bit integer as text, since JavaScript would round it."""

    value: str


class FloatValue(Message, tag="float"):
    """Holds a real. One too large for 64 bits, such as 1e999, is an infinity."""

    value: Annotated[Raw, Meta(extra_json_schema={"type": "number"})]


class TextValue(Message, tag="text"):
    """Holds text."""

    value: str


class BlobValue(Message, tag="blob"):
    """Holds bytes, whose base64 may lack its padding."""

    base64: str


Value = NullValue | IntegerValue | FloatValue | TextValue | BlobValue


class NamedArg(Message):
    """Gives a parameter's value. The name may lack its sign."""

    name: str
    value: Value


class SqlText(Message):
    """Gives SQL either as text or by the id under which the stream has stored it."""

    sql: str | None = None
    sql_id: SqlId | None = None


class Stmt(SqlText):
    """Holds one statement with its arguments."""

    args: list[Value] | None = None
    named_args: list[NamedArg] | None = None
    want_rows: bool | None = None


class OkCondition(Message, tag="ok"):
    """Holds if that step ran and succeeded."""

    step: StepNumber


class ErrorCondition(Message, tag="error"):
    """Holds if that step ran and failed."""

    step: StepNumber


class NotCondition(Message, tag="not"):
    """Holds if the other does not."""

    cond: "Condition"


class AndCondition(Message, tag="and"):
    """Holds if all the others do."""

    conds: "list[Condition]"


class OrCondition(Message, tag="or"):
    """Holds if any of the others does."""

    conds: "list[Condition]"


class AutocommitCondition(Message, tag="is_autocommit"):
    """Holds outside a transaction."""


Condition = (
    OkCondition | ErrorCondition | NotCondition | AndCondition | OrCondition | AutocommitCondition
)


class BatchStep(Message):
    """Holds a statement that runs unless its condition is false."""

    stmt: Stmt
    condition: Condition | None = None


class Batch(Message):
    """Lists steps, which run in order."""

    steps: list[BatchStep]


class ExecuteRequest(Message, tag="execute"):
    """Run one statement."""

    stmt: Stmt


class BatchRequest(Message, tag="batch"):
    """Run a batch."""

    batch: Batch


class SequenceRequest(SqlText, tag="sequence"):
    """Run a script, up to its first statement that fails."""


class DescribeRequest(SqlText, tag="describe"):
    """Give a statement's parameters and columns, and do not run it."""


class StoreSqlRequest(Message, tag="store_sql"):
    """Keep SQL under an id, for as long as the stream."""

    sql_id: SqlId
    sql: str


class CloseSqlRequest(Message, tag="close_sql"):
    """Forget stored SQL."""

    sql_id: SqlId


class GetAutocommitRequest(Message, tag="get_autocommit"):
    """Say whether the stream is outside a transaction."""


class CloseRequest(Message, tag="close"):
    """End the stream, and roll back any transaction."""


StreamRequest = (
    ExecuteRequest
    | BatchRequest
    | SequenceRequest
    | DescribeRequest
    | StoreSqlRequest
    | CloseSqlRequest
    | GetAutocommitRequest
    | CloseRequest
)


class PipelineBody(Message):
    """Lists requests for the stream that the baton names, or for a new one."""

    requests: list[StreamRequest]
    baton: str | None = None


class CursorBody(Message):
    """Holds a batch whose results are to come as lines."""

    batch: Batch
    baton: str | None = None


class Failure(Message, omit_defaults=True):
    """Describes an error. `extended_code` is given where SQLite has one that says more."""

    message: str
    code: str
    extended_code: str | None = None


class Column(Message):
    """Describes a column of a result."""

    name: str
    decltype: str | None


class StmtResult(Message):
    """Holds what one statement gave."""

    cols: list[Column]
    # Each is a list of values.
    rows: list[Annotated[Raw, Meta(extra_json_schema={"type": "array"})]]
    affected_row_count: int
    last_insert_rowid: str | None


class BatchResult(Message):
    """Has a result or an error for each step that ran, and null for the rest."""

    step_results: list[StmtResult | None]
    step_errors: list[Failure | None]


class Parameter(Message):
    """Names a parameter with its sign. A bare `?` has no name."""

    name: str | None


class DescribeResult(Message):
    """Describes a statement."""

    params: list[Parameter]
    cols: list[Column]
    is_explain: bool
    is_readonly: bool


class ExecuteResponse(Message, tag="execute"):
    """Answers `execute`."""

    result: StmtResult


class BatchResponse(Message, tag="batch"):
    """Answers `batch`."""

    result: BatchResult


class SequenceResponse(Message, tag="sequence"):
    """Answers `sequence`."""


class DescribeResponse(Message, tag="describe"):
    """Answers `describe`."""

    result: DescribeResult


class StoreSqlResponse(Message, tag="store_sql"):
    """Answers `store_sql`."""


class CloseSqlResponse(Message, tag="close_sql"):
    """Answers `close_sql`."""


class GetAutocommitResponse(Message, tag="get_autocommit"):
    """Answers `get_autocommit`."""

    is_autocommit: bool


class CloseResponse(Message, tag="close"):
    """Answers `close`."""


StreamResponse = (
    ExecuteResponse
    | BatchResponse
    | SequenceResponse
    | DescribeResponse
    | StoreSqlResponse
    | CloseSqlResponse
    | GetAutocommitResponse
    | CloseResponse
)


class OkResult(Message, tag="ok"):
    """Holds the response to a request that succeeded."""

    response: StreamResponse


class ErrorResult(Message, tag="error"):
    """Holds the error of a request that failed."""

    error: Failure


class Continuation(Message):
    """Gives the baton for the stream's next request, or null if the stream is closed."""

    baton: str | None
    # It is always null, since a node cannot know by what address a client reaches it.
    base_url: str | None


class PipelineAnswer(Continuation):
    """Lists the result of each request."""

    results: list[OkResult | ErrorResult]


class StepBeginEntry(Message, tag="step_begin"):
    """Begins a step's lines in a cursor."""

    step: int
    cols: list[Column]


class RowEntry(Message, tag="row"):
    """Holds one row in a cursor."""

    row: Raw


class StepEndEntry(Message, tag="step_end"):
    """Ends a step's lines in a cursor."""

    affected_row_count: int
    last_insert_rowid: str | None


class StepErrorEntry(Message, tag="step_error"):
    """Stands for a step that failed in a cursor."""

    step: int
    error: Failure
