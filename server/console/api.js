// Requests to the node that served the page, with the token if it wants one.

const TOKEN_ITEM = "quorlite-token";
const POLL_MILLISECONDS = 1000;
// A frozen node keeps its connections open, and would otherwise leave old figures on show.
const POLL_PATIENCE_MILLISECONDS = 5000;

// The node's or the user's to mend, and no bug of the page.
class Refused extends Error {
  constructor(message, facts = {}) {
    super(message);
    Object.assign(this, facts);
  }
}

let tokenGiven = null;

// Requests that are refused together share one question.
function askForToken(wasWrong) {
  tokenGiven ??= new Promise((resolve) => {
    say("token-error", wasWrong ? "The node refused that token." : "");
    byId("sign-in").showModal();
    byId("token-form").onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(TOKEN_ITEM, byId("token").value.trim());
      byId("token").value = "";
      tokenGiven = null;
      byId("sign-in").close();
      resolve();
    };
  });
  return tokenGiven;
}

const randomId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
const withQuery = (path, options) => `${path}?${new URLSearchParams(options)}`;

// Sends a request, and returns the answer's text. Every path is relative to the page.
async function call(path, { body, method = body ? "POST" : "GET", writes, patience } = {}) {
  // A browser sends a request again by itself if a connection that it has reused breaks.
  const headers = writes ? { "Idempotency-Key": randomId() } : {};
  for (;;) {
    const token = sessionStorage.getItem(TOKEN_ITEM);
    byId("forget-token").hidden = !token;
    let response, text;
    try {
      response = await fetch(path, {
        method,
        headers: token ? { ...headers, Authorization: `Bearer ${token}` } : headers,
        body,
        cache: "no-store",
        signal: patience && AbortSignal.timeout(patience),
      });
      text = await response.text();
    } catch {
      const doubt = writes ? " If this was a write, it may have committed." : "";
      throw new Refused(`The node at ${location.host} does not answer.${doubt}`);
    }
    if (response.ok) return text;
    if (response.status !== 401) throw refusal(response, text);
    if (token === sessionStorage.getItem(TOKEN_ITEM)) await askForToken(token !== null);
  }
}

function refusal(response, text) {
  try {
    const { message, ...facts } = JSON.parse(text).error;
    return new Refused(message, facts);
  } catch {
    return new Refused(`Something other than Quorlite answered, with HTTP ${response.status}.`);
  }
}

const report = async (path) =>
  JSON.parse(await call(path, { patience: POLL_PATIENCE_MILLISECONDS }));
const post = async (path, fields) => JSON.parse(await call(path, { body: JSON.stringify(fields) }));

async function poll(work) {
  try {
    if (!document.hidden) await work();
  } finally {
    setTimeout(poll, POLL_MILLISECONDS, work);
  }
}

function startApi() {
  // Nothing works without a token, so Escape does not dismiss the question.
  byId("sign-in").addEventListener("close", () => tokenGiven && byId("sign-in").showModal());
  byId("forget-token").addEventListener("click", () => {
    // The statements go too, since whoever comes next may not be meant to read them.
    sessionStorage.clear();
    location.reload();
  });
}
