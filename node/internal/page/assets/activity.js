// Live transfers, and the registries.

import {badge, byId, el, empty, head, meter, show} from './dom.js';
import {ago, bytes, duration, number} from './format.js';

const transfersShown = 6;
const upstreamsShown = 12;

function transfer({peer, repository, digest, size, done, parent, upstream, background}) {
  return el('li', {},
    el('div.clip.name', {title: `${repository}@${digest}`}, repository),
    meter(done / size, background ? 'idle' : null),
    el('div.spread.note', {},
      el('span.clip', {}, `${upstream ? 'registry' : parent || 'no source yet'} → ${peer}`, background && ' (replica)'),
      el('span', {}, size > 0 ? `${bytes(done)} of ${bytes(size)}` : bytes(done))));
}

export function showTransfers({activity}) {
  const total = activity?.transferCount ?? 0, listed = activity?.transfers.slice(0, transfersShown) ?? [];
  show(byId('transfers'),
    head('transfers', 'Transfers', total > 0 && `${number(total)} under way`),
    total === 0 ? empty(activity ? 'Nothing is being downloaded.' : 'Asking the peers…') : el('ul.rows', {},
      listed.map(transfer),
      total > listed.length && el('li.note', {}, `and ${number(total - listed.length)} more, with less left to do`)));
}

const states = new Map([['failing', ['bad', 'failing']], ['limited', ['warn', 'rate-limited']], ['answering', ['good', 'answering']]]);

function quota({remaining, limit, windowSeconds}) {
  const ofLimit = limit > 0 ? ` of ${number(limit)}` : '', period = windowSeconds > 0 ? ` per ${duration(1000 * windowSeconds)}` : '';
  return [
    limit > 0 && meter(remaining / limit, remaining <= limit / 10 ? 'warn' : null),
    el('div.note', {}, `Rate limit: ${number(remaining)} left${ofLimit}${period}`),
  ];
}

function upstream({registry, state, cause, asked, askedBy, rateLimit}, now) {
  return el('li', {},
    el('div.spread', {}, el('span.clip.name', {title: registry}, registry), badge(...states.get(state) ?? ['warn', state])),
    cause && el('div.note.cause', {title: cause}, cause),
    rateLimit && quota(rateLimit),
    el('div.note', {}, `Asked ${ago(now - Date.parse(asked))} by ${askedBy}`));
}

export function showUpstreams({activity, now}) {
  const severity = up => [...states.keys()].indexOf(up.state);
  const all = activity?.upstreams.toSorted((a, b) => severity(a) - severity(b)) ?? [];
  show(byId('upstreams'),
    head('upstreams', 'Registries', all.length > 0 && 'when last asked'),
    all.length === 0 ? empty(activity ? 'No registry has been asked yet.' : 'Asking the peers…') : el('ul.rows', {},
      all.slice(0, upstreamsShown).map(each => upstream(each, now)),
      all.length > upstreamsShown && el('li.note', {}, `and ${all.length - upstreamsShown} more`)));
}
