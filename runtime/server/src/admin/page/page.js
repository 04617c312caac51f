// Fills the page from status.json, every two seconds.

import { count, element, plot, short, size, time } from "./draw.js";

const [INTERVAL_MS, PATIENCE_MS, MOST_TENANTS] = [2000, 8000, 50];
const COLOURS = ["#2f7ed8", "#e08a1e", "#2ca58d", "#a05cc8", "#d8527f", "#8a9a22", "#21a8c9", "#9c6b4e"];
// A heading, a tenant's figure, and whether any of that deserves a look.
const COLUMNS = [
  ["Running", (it) => it.running],
  ["Waiting", (it) => it.waiting, "warn"],
  ["Pages", (it) => it.used_pages],
  ["Cached", (it) => it.cached_pages],
  ["Served", (it) => it.served],
  ["Over limit", (it) => it.rate_limited, "warn"],
  ["Tokens in", (it) => it.prompt_tokens],
  ["Tokens out", (it) => it.completion_tokens],
];

const $ = (id) => document.getElementById(id);
const write = (id, text, className = "") => Object.assign($(id), { textContent: text, className });
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

// A tenant keeps its colour for as long as the page is open.
const colours = new Map();
function coloured(made, name) {
  if (!colours.has(name)) colours.set(name, COLOURS[colours.size % COLOURS.length]);
  made.style.setProperty("--colour", colours.get(name));
  return made;
}

function list(id, rows) {
  const row = ([name, text, state = ""]) => [element("dt", "", name), element("dd", state, text)];
  $(id).replaceChildren(...rows.flatMap(row));
}

function showHealth(status, state, alarm) {
  write("status", status.replace("_", " "), state);
  write("alarm", alarm).hidden = !alarm;
}

function showTenants({ tenants, pages: all }) {
  const part = (name, pages, className) => {
    const made = coloured(element("span", className), name);
    made.style.width = `${(100 * pages) / all}%`;
    made.title = `${name}: ${count(pages)} ${className} pages`;
    return pages ? [made] : [];
  };
  const parts = (it) => [...part(it.name, it.used_pages, "used"), ...part(it.name, it.cached_pages, "cached")];
  $("pool").replaceChildren(...tenants.flatMap(parts));
  const total = (name) => sum(tenants, (it) => it[name]);
  write("running", count(total("running")));
  write("waiting", count(total("waiting")), total("waiting") ? "warn" : "");
  write("used", count(total("used_pages")));
  write("cached", count(total("cached_pages")));
  write("pages", count(all));

  const busy = (it) => it.running + it.waiting;
  const busiest = new Set(tenants.toSorted((a, b) => busy(b) - busy(a) || b.served - a.served).slice(0, MOST_TENANTS));
  const row = (it) => {
    const cells = COLUMNS.map(([label, figure, state]) => {
      const cell = element("td", (figure(it) && state) || "", count(figure(it)));
      cell.dataset.label = label;
      return cell;
    });
    return element("tr", "", coloured(element("th", "", element("bdi", "", it.name)), it.name), ...cells);
  };
  $("tenants").replaceChildren(...tenants.filter((it) => busiest.has(it)).map(row));
  const hidden = tenants.length - busiest.size;
  write("more", tenants.length ? (hidden ? `${count(hidden)} quieter tenants are only in /metrics.` : "") : "No requests yet.");
}

function showHistory({ history }) {
  const [tenSeconds, minute] = [history.slice(-5), history.slice(-30)];
  const rate = sum(tenSeconds, (it) => it.generated_tokens) / sum(tenSeconds, (it) => it.seconds);
  const latency = sum(minute, (it) => it.first_token.sum) / sum(minute, (it) => it.first_token.count);
  write("rate", count(rate || 0));
  write("latency", Number.isFinite(latency) ? time(latency) : "none");
  const perSecond = (name) => (it) => it[name] / it.seconds;
  const times = (name) => [(it) => it[name].sum / it[name].count, (it) => (it[name].count ? it[name].most : NaN)];
  plot($("throughput"), history, [perSecond("generated_tokens"), perSecond("prompt_tokens")], short);
  plot($("first-token"), history, times("first_token"), time);
  plot($("inter-token"), history, times("inter_token"), time);
}

function defences(now) {
  const trips = Object.entries(now.trips);
  const tripped = trips.filter(([, times]) => times).map(([kind, times]) => `${kind} ${count(times)}`);
  const passed = `${count(now.canaries)} passed, the last ${time(Math.max(1, now.canary_age))} ago`;
  const gaps = now.sandbox_gaps.join(", ");
  const off = (text) => [text, ""];
  const either = (isWrong, wrong, state, right) => (isWrong ? [wrong, state] : [right, "good"]);
  return [
    ["Canaries", ...either(now.status == "quarantined", `quarantined; ${passed}`, "bad", passed)],
    ["Page stamps", ...either(now.stamp_failures, `${count(now.stamp_failures)} failed`, "bad", "none failed")],
    ["Sandbox", ...either(gaps, `does not forbid ${gaps}`, "warn", "fully enforced")],
    ["Audit log", ...(now.audit_failing === null ? off("off") : either(now.audit_failing, "failing", "bad", "being written"))],
    ["Keys", ...(now.keys === null ? off("none: anyone may call") : [`${count(now.keys)} in force`, "good"])],
    ["Tripwire", ...(trips.length ? either(tripped.length, `tripped: ${tripped.join(", ")}`, "warn", "not tripped") : off("off"))],
    ...now.refused_files.map((file) => ["Reload", `the new ${file} file is refused`, "bad"]),
  ];
}

function showPlan(now) {
  const worker = now.plan.workers.find((it) => it.role == (now.role ?? "worker"));
  const total = (name) => size(sum(worker.devices, (it) => it[name]));
  list("plan", [
    ["Window", `${count(worker.context_tokens)} tokens, ${worker.precision}, ${worker.weights} weights`],
    ["Pool", `${count(worker.kv_pool_tokens)} tokens, ${total("kv_pool_bytes")}`],
    ["Memory", `${total("total_bytes")} planned, of ${total("memory_bytes")}`],
    ["Hardware", now.hardware],
    ["Fingerprint", now.fingerprint],
  ]);
  write("plan-table", now.plan_table);
}

function show(now) {
  const guards = defences(now);
  const failing = guards.filter(([, , state]) => state == "bad").map(([name, text]) => `${name}: ${text}`);
  const state = { ready: "good", draining: "warn" }[now.status] ?? "bad";
  showHealth(now.status, state, now.reason || failing.join(". "));
  document.title = `${now.status} · ${now.model}`;
  write("model", now.model);
  write("identity", [now.worker, now.role, `Plimsoll ${now.version}`, `up ${time(now.uptime || 1)}`].filter(Boolean).join(" · "));
  showTenants(now);
  showHistory(now);
  list("defences", guards);
  showPlan(now);
}

async function refresh() {
  const main = document.querySelector("main");
  try {
    // From the origin, since `fetch` refuses an address that has a password in it.
    const address = new URL("status.json", location.origin + location.pathname);
    const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (!response.ok) throw new Error(await response.text());
    show(await response.json());
    main.classList.remove("stale");
  } catch (error) {
    document.title = "unreachable";
    showHealth("unreachable", "bad", `The figures below are old: ${error.message}`);
    main.classList.add("stale");
  }
  setTimeout(refresh, INTERVAL_MS);
}

$("columns").append(...["Tenant", ...COLUMNS.map(([label]) => label)].map((label) => element("th", "", label)));
refresh();
