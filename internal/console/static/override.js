// A tenant's override: what it says, and setting and removing it.

import { call } from "./api.js";
import { change, countInput, field, input } from "./dialog.js";
import { button, card, h } from "./dom.js";
import { rate } from "./format.js";
import { moment } from "./time.js";

const pathOf = (tenant) => `/admin/rate-limit-overrides/${encodeURIComponent(tenant)}`;

// localInput spells a time as a datetime-local field takes it.
function localInput(time) {
  const at = new Date(time);
  return new Date(at - at.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}

function set(tenant, old) {
  const pair = (...fields) => h("div", { class: "pair" }, fields);
  const windowField = (label, name) => field(label, input(name, { value: old[name], placeholder: "As in tier" }));
  const shown = old.expires_at && localInput(old.expires_at);
  const expiry = input("expires_at", { type: "datetime-local", value: shown });
  change({
    title: `Override the limits of ${tenant}`,
    verb: "Save override",
    fields: [
      h("p", { class: "muted" }, "Give at least one count. Empty fields stay as the tier has them, and 0 refuses every request. A window is like 60s or 1h."),
      pair(field("Tenant limit", countInput("limit", old.limit)), windowField("Tenant window", "window")),
      pair(field("Key limit", countInput("key_limit", old.key_limit)), windowField("Key window", "key_window")),
      pair(field("Daily quota", countInput("day", old.day)), field("Monthly quota", countInput("month", old.month))),
      field("Reason", input("reason", { value: old.reason })),
      field("Expires", expiry),
    ],
    // The field holds neither seconds nor a zone, so reading it back would move the time.
    submit: (values) => call("PUT", pathOf(tenant), expiry.value === shown ? { ...values, expires_at: old.expires_at } : values),
    done: "The override is in force.",
  });
}

function remove(tenant) {
  change({
    title: "Remove the override?",
    verb: "Remove override",
    danger: true,
    fields: h("p", {}, h("strong", {}, tenant), " goes back to the limits of its tier at once."),
    submit: () => call("DELETE", pathOf(tenant)),
    done: "The override is removed.",
  });
}

function facts(o) {
  const count = (n, window) => n !== undefined && rate(n, window);
  const lines = [
    ["Tenant limit", count(o.limit, o.window)],
    ["Key limit", count(o.key_limit, o.key_window)],
    ["Daily quota", count(o.day, "day")],
    ["Monthly quota", count(o.month, "month")],
    ["Reason", o.reason],
    ["Expires", o.expires_at ? moment(o.expires_at) : "Never"],
  ];
  return h("dl", { class: "facts" }, lines.map(([name, value]) => value && [h("dt", {}, name), h("dd", {}, value)]));
}

export function overrideCard({ tenant, override }) {
  if (!override) {
    return card("Override", h("p", { class: "muted" }, "None. The tier's limits apply."), button("Set override", () => set(tenant, {})));
  }
  return card("Override", facts(override), button("Edit override", () => set(tenant, override)), button("Remove override", () => remove(tenant), { class: "bad" }));
}
